//! Branches, loops and returns.

use quote::quote;
use syn::spanned::Spanned;
use syn::visit_mut::VisitMut;
use syn::{Block, Expr, ExprForLoop, ExprIf, RangeLimits, Stmt, parse_quote, parse_quote_spanned};

use super::operators::is_constant;
use super::{Rewriter, hidden};

/// Turns `if c { …; return a; } rest` into `if c { …; a } else { rest }`, and a last `return a` into `a`.
pub(super) fn unfold_returns(block: &mut Block) {
    if let Some(Stmt::Expr(Expr::Return(last), _)) = block.stmts.last_mut() {
        let value = last.expr.take();
        block.stmts.pop();
        block.stmts.extend(value.map(|value| Stmt::Expr(*value, None)));
    }
    let ends_in_return =
        |block: &Block| matches!(block.stmts.last(), Some(Stmt::Expr(Expr::Return(_), _)));
    let is_guard = |statement: &Stmt| matches!(statement, Stmt::Expr(Expr::If(conditional), _) if conditional.else_branch.is_none() && ends_in_return(&conditional.then_branch));
    if let Some(position) = block.stmts.iter().position(is_guard) {
        let mut rest = Block { stmts: block.stmts.split_off(position + 1), ..block.clone() };
        unfold_returns(&mut rest);
        if let Stmt::Expr(Expr::If(guard), semicolon) = &mut block.stmts[position] {
            unfold_returns(&mut guard.then_branch);
            (guard.else_branch, *semicolon) =
                (Some((parse_quote!(else), parse_quote!(#rest))), None);
        }
    }
}

impl Rewriter {
    /// Rewrites one arm of a branch. A constant at its end is the arm's value, so it becomes an
    /// operand.
    fn arm(&mut self, mut block: Block) -> Block {
        let is_constant =
            matches!(block.stmts.last(), Some(Stmt::Expr(last, None)) if is_constant(last));
        let last = is_constant.then(|| block.stmts.pop()).flatten();
        self.visit_block_mut(&mut block);
        if let Some(Stmt::Expr(last, _)) = last {
            block.stmts.push(Stmt::Expr(self.operand(&last), None));
        }
        block
    }

    pub(super) fn branch(&mut self, conditional: &ExprIf) -> Expr {
        let (span, then) = (conditional.cond.span(), &conditional.then_branch);
        let otherwise: Block = match conditional.else_branch.as_ref().map(|(_, branch)| &**branch) {
            Some(Expr::Block(otherwise)) => otherwise.block.clone(),
            otherwise => parse_quote!({ #otherwise }),
        };
        if let Expr::Let(test) = &*conditional.cond {
            let (pattern, value) = (&test.pat, &test.expr);
            return self
                .rewritten(&parse_quote!(match #value { #pattern => #then, _ => #otherwise }));
        }
        let (syntax, condition) = (self.syntax(span), self.operand(&conditional.cond));
        let [then, otherwise] = [then.clone(), otherwise].map(|block| self.arm(block));
        let [fork, a, b] = ["fork", "a", "b"].map(hidden);
        let [then, otherwise] = [then, otherwise].map(|block| {
            quote!(match #fork.enter() {
                true => ::core::option::Option::Some(#syntax::Arm::settle(#block)),
                false => ::core::option::Option::None,
            })
        });
        parse_quote_spanned!(span=> ({
            let mut #fork = #syntax::Fork::new(#condition);
            let #a = #then;
            let #b = #otherwise;
            #fork.join(#a, #b)
        }))
    }

    /// Rewrites a `for` loop. A loop over a range runs on the device, unless it has `#[unroll]`.
    /// Any other loop is unrolled.
    pub(super) fn each(&mut self, for_loop: &ExprForLoop) -> Expr {
        let (span, mut pattern, body) =
            (for_loop.expr.span(), (*for_loop.pat).clone(), &for_loop.body);
        let (mut items, mut step) = (&*for_loop.expr, parse_quote!(1));
        if let Expr::MethodCall(call) = items
            && let (Expr::Paren(inner), Some(first), true) =
                (&*call.receiver, call.args.first(), call.method == "step_by")
        {
            (items, step) = (&inner.expr, first.clone());
        }
        let range = match items {
            Expr::Range(range) => {
                let (Some(start), Some(end)) = (&range.start, &range.end) else {
                    return self.refuse(range, "a kernel's range needs both of its ends");
                };
                let end = match range.limits {
                    RangeLimits::Closed(_) => parse_quote_spanned!(span=> (#end) + 1),
                    RangeLimits::HalfOpen(_) => (**end).clone(),
                };
                let [start, end, step] =
                    [&**start, &end, &step].map(|operand| self.operand(operand));
                Some(quote!(#start, #end, #step))
            }
            _ => None,
        };
        let is_unrolled =
            for_loop.attrs.iter().any(|attribute| attribute.path().is_ident("unroll"));
        let (mut body, on_device) = (parse_quote!(#body), range.is_some() && !is_unrolled);
        let items = match range {
            Some(range) => self.call(span, if on_device { "range" } else { "unrolled" }, range),
            None => self.rewritten(&for_loop.expr),
        };
        self.jumping(on_device, |this| this.scoped([&mut pattern], &mut body));
        parse_quote_spanned!(span=> for #pattern in #items { #body; })
    }
}
