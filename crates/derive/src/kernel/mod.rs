//! `#[kernel]`: rewriting a function's operators and control flow as calls that record them.

mod flow;
mod operators;

use flow::unfold_returns;
use operators::{is_constant, kind};
use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{
    Block, Error, Expr, FnArg, Ident, ImplItem, Item, Local, Pat, PatIdent, Path, ReturnType,
    Signature, Stmt, Type, UnOp, parse_quote, parse_quote_spanned,
};

pub(crate) fn expand(root: &Path, mut item: Item) -> syn::Result<TokenStream> {
    let syntax = parse_quote!(#root::syntax);
    let mut rewriter = Rewriter { syntax, names: Vec::new(), can_jump: false, errors: Vec::new() };
    match &mut item {
        Item::Fn(function) => rewriter.function(&mut function.sig, &mut function.block),
        Item::Impl(block) => block.items.iter_mut().for_each(|item| {
            if let ImplItem::Fn(function) = item {
                rewriter.function(&mut function.sig, &mut function.block);
            }
        }),
        other => return Err(Error::new_spanned(other, "`#[kernel]` goes on a `fn` or an `impl`")),
    }
    let errors = rewriter.errors.into_iter().map(Error::into_compile_error);
    Ok(quote! {
        #(#errors)*
        #[allow(unused_braces, unused_parens, clippy::let_unit_value, clippy::unit_arg)]
        #[allow(clippy::unnecessary_operation)]
        #item
    })
}

struct Rewriter {
    /// The path of the module whose functions the generated code calls.
    syntax: Path,
    /// The names in scope, each with whether it is `mut`, which makes it a variable on the device.
    names: Vec<(Ident, bool)>,
    /// Whether the innermost loop runs on the device.
    can_jump: bool,
    errors: Vec<Error>,
}

/// Returns a hygienic identifier, which the kernel's own code can't refer to.
fn hidden(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

impl Rewriter {
    fn refuse(&mut self, at: impl ToTokens, message: &str) -> Expr {
        self.errors.push(Error::new_spanned(at, message));
        parse_quote!(::core::unreachable!())
    }

    /// Builds a call to a function of the `syntax` module, with the span of the code that it
    /// replaces.
    fn call(&self, span: Span, function: &str, arguments: TokenStream) -> Expr {
        let (syntax, function) = (self.syntax(span), Ident::new(function, span));
        parse_quote_spanned!(span=> #syntax::#function(#arguments))
    }

    fn syntax(&self, span: Span) -> TokenStream {
        let tokens = self.syntax.to_token_stream().into_iter();
        TokenStream::from_iter(tokens.map(|mut token| {
            token.set_span(span);
            token
        }))
    }

    fn function(&mut self, signature: &mut Signature, body: &mut Block) {
        if let Some(token) = signature.asyncness {
            self.refuse(token, "a kernel can't be `async`");
        }
        self.names.clear();
        let mut declarations = Vec::new();
        for argument in &mut signature.inputs {
            if let FnArg::Typed(argument) = argument {
                declarations.extend(self.bind(&mut argument.pat));
            }
        }
        unfold_returns(body);
        self.visit_block_mut(body);
        let syntax = &self.syntax;
        let gives_value = matches!(&signature.output, ReturnType::Type(_, ty) if ty.to_token_stream().to_string() == "Value");
        let result = if gives_value { quote!(#syntax::value(#body)) } else { quote!(#body) };
        *body = parse_quote!({
            #[allow(unused_imports)]
            use #syntax::{Declare as _, Load as _, Store as _};
            #(#declarations)*
            #result
        });
    }

    /// Brings a pattern's names into scope, and returns the statements that declare its `mut` names
    /// as device variables.
    fn bind(&mut self, pattern: &mut Pat) -> Vec<Stmt> {
        struct Names(Vec<(Ident, bool)>);

        impl VisitMut for Names {
            fn visit_pat_ident_mut(&mut self, name: &mut PatIdent) {
                self.0.push((name.ident.clone(), name.mutability.take().is_some()));
                visit_mut::visit_pat_ident_mut(self, name);
            }
        }

        let mut names = Names(Vec::new());
        names.visit_pat_mut(pattern);
        let variables = names.0.iter().filter(|(_, is_variable)| *is_variable);
        let declarations = variables
            .map(|(name, _)| parse_quote_spanned!(name.span()=> let #name = #name.declare();));
        let declarations = declarations.collect();
        self.names.extend(names.0);
        declarations
    }

    /// Rewrites `body` with the names that these patterns bind in scope.
    fn scoped<'a>(&mut self, patterns: impl IntoIterator<Item = &'a mut Pat>, body: &mut Expr) {
        let outer = self.names.len();
        let declarations =
            Vec::from_iter(patterns.into_iter().flat_map(|pattern| self.bind(pattern)));
        self.visit_expr_mut(body);
        if !declarations.is_empty() {
            *body = parse_quote!({ #(#declarations)* #body });
        }
        self.names.truncate(outer);
    }

    fn jumping<R>(&mut self, can_jump: bool, body: impl FnOnce(&mut Self) -> R) -> R {
        let outer = std::mem::replace(&mut self.can_jump, can_jump);
        let result = body(self);
        self.can_jump = outer;
        result
    }

    fn variable(&self, expression: &Expr) -> Option<Ident> {
        let Expr::Path(path) = expression else { return None };
        let name = path.path.get_ident()?;
        let (_, is_variable) = self.names.iter().rfind(|(known, _)| known == name)?;
        is_variable.then(|| name.clone())
    }

    fn rewritten(&mut self, expression: &Expr) -> Expr {
        let mut expression = expression.clone();
        self.visit_expr_mut(&mut expression);
        expression
    }

    fn local(&mut self, mut local: Local) -> Vec<Stmt> {
        let Some(init) = local.init.as_mut().filter(|init| init.diverge.is_none()) else {
            let refusal =
                self.refuse(&local, "a kernel's `let` needs a value, and can't have an `else`");
            return vec![parse_quote!(#refusal;)];
        };
        let value = match (&local.pat, &*init.expr) {
            (Pat::Type(typed), value) if kind(&typed.ty).is_some() => {
                let (value, pattern) = (self.operand(value), (*typed.pat).clone());
                let value = self.converted("typed", value, &typed.ty);
                local.pat = pattern;
                value
            }
            (Pat::Ident(name), Expr::Repeat(array)) if name.mutability.is_some() => {
                let (first, len) = (self.operand(&array.expr), self.operand(&array.len));
                self.call(array.span(), "repeated", quote!(#first, #len))
            }
            (Pat::Ident(name), value) if name.mutability.is_some() => self.operand(value),
            (_, value) => self.rewritten(value),
        };
        *init.expr = value;
        let declarations = self.bind(&mut local.pat);
        [Stmt::Local(local)].into_iter().chain(declarations).collect()
    }
}

impl VisitMut for Rewriter {
    fn visit_type_mut(&mut self, _: &mut Type) {}

    fn visit_item_mut(&mut self, _: &mut Item) {}

    fn visit_macro_mut(&mut self, invocation: &mut syn::Macro) {
        if !invocation.path.is_ident("matches") {
            self.refuse(&invocation.path, "a kernel has no macros but `matches!`");
        }
    }

    fn visit_field_value_mut(&mut self, field: &mut syn::FieldValue) {
        if self.variable(&field.expr).is_some() {
            field.colon_token = Some(Default::default());
        }
        self.visit_expr_mut(&mut field.expr);
    }

    fn visit_block_mut(&mut self, block: &mut Block) {
        let outer = self.names.len();
        for statement in std::mem::take(&mut block.stmts) {
            // A block-like statement needs no semicolon, but the expression it was rewritten to
            // may.
            if let Some(Stmt::Expr(_, end @ None)) = block.stmts.last_mut() {
                *end = Some(Default::default());
            }
            match statement {
                Stmt::Local(local) => block.stmts.extend(self.local(local)),
                mut other => {
                    self.visit_stmt_mut(&mut other);
                    block.stmts.push(other);
                }
            }
        }
        self.names.truncate(outer);
    }

    fn visit_expr_mut(&mut self, expression: &mut Expr) {
        let span = expression.span();
        let syntax = self.syntax(span);
        if let Some(name) = self.variable(expression) {
            return *expression = parse_quote_spanned!(span=> #name.get());
        }
        *expression = match expression {
            _ if is_constant(expression) => return,
            Expr::Binary(binary) => self.binary(&binary.left, binary.op, &binary.right),
            Expr::Unary(unary) if !matches!(unary.op, UnOp::Deref(_)) => {
                let name = if matches!(unary.op, UnOp::Neg(_)) { quote!(Neg) } else { quote!(Not) };
                let operand = self.operand(&unary.expr);
                self.call(span, "unary", quote!(#syntax::Unary::#name, #operand))
            }
            Expr::Cast(cast) => {
                let operand = self.operand(&cast.expr);
                match cast.ty.to_token_stream().to_string().ends_with("size") {
                    true => self.call(span, "as_index", quote!(#operand)),
                    false => self.converted("cast", operand, &cast.ty),
                }
            }
            Expr::Assign(assignment) => self.assignment(&assignment.left, &assignment.right, |_, _, value| parse_quote!(#value)),
            Expr::Index(indexing) if !matches!(*indexing.index, Expr::Range(_)) => {
                let (array, position) = (self.place(&indexing.expr), self.position(&indexing.index));
                parse_quote_spanned!(span=> #array.load_at(&#position))
            }
            Expr::Reference(reference) => match (self.variable(&reference.expr), reference.mutability) {
                (Some(name), Some(_)) => parse_quote_spanned!(span=> &mut #name.lend()),
                _ => return *reference.expr = self.place(&reference.expr),
            },
            Expr::MethodCall(call) => {
                *call.receiver = self.place(&call.receiver);
                return call.args.iter_mut().for_each(|argument| self.visit_expr_mut(argument));
            }
            Expr::Repeat(repeat) => return self.visit_expr_mut(&mut repeat.expr),
            Expr::If(conditional) => self.branch(conditional),
            Expr::ForLoop(for_loop) if for_loop.label.is_none() => self.each(for_loop),
            Expr::While(while_loop) if while_loop.label.is_none() && !matches!(*while_loop.cond, Expr::Let(_)) => {
                let (condition, body) = (&while_loop.cond, &while_loop.body);
                self.rewritten(&parse_quote_spanned!(span=> loop { if !(#condition) { break; } #body }))
            }
            Expr::Loop(endless) if endless.label.is_none() => {
                let (forever, mut body) = (self.call(span, "forever", quote!()), endless.body.clone());
                self.jumping(true, |this| this.visit_block_mut(&mut body));
                parse_quote_spanned!(span=> for _ in #forever #body)
            }
            Expr::Break(jump) if self.can_jump && jump.label.is_none() && jump.expr.is_none() => self.call(span, "leave", quote!()),
            Expr::Continue(jump) if self.can_jump && jump.label.is_none() => self.call(span, "skip", quote!()),
            Expr::Match(matching) => {
                self.visit_expr_mut(&mut matching.expr);
                return matching.arms.iter_mut().for_each(|arm| {
                    self.scoped([&mut arm.pat], &mut arm.body);
                    arm.comma = Some(Default::default());
                });
            }
            Expr::Closure(closure) => {
                return self.jumping(false, |this| this.scoped(&mut closure.inputs, &mut closure.body));
            }
            Expr::Unsafe(unchecked) => {
                self.visit_block_mut(&mut unchecked.block);
                let (guard, body) = (hidden("_unchecked"), &unchecked.block);
                return unchecked.block = parse_quote!({ let #guard = #syntax::unchecked(); #body });
            }
            Expr::Const(_) => return,
            Expr::Break(_) | Expr::Continue(_) => self.refuse(&expression, "a kernel can only leave the innermost loop, with no value, and not if that is unrolled"),
            Expr::ForLoop(_) | Expr::While(_) | Expr::Loop(_) => self.refuse(&expression, "a kernel's loops have no labels and no `while let`"),
            Expr::Return(_) => self.refuse(&expression, "a kernel can only return from the end of an outermost `if` that has no `else`"),
            Expr::Try(_) | Expr::Await(_) | Expr::Async(_) | Expr::Let(_) => self.refuse(&expression, "a kernel has no `?`, no `async` and no chain of `let`s"),
            _ => return visit_mut::visit_expr_mut(self, expression),
        };
    }
}
