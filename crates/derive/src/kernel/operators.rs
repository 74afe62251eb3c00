//! Literals, operators, indexing and assignment.

use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{BinOp, Expr, Ident, Lit, Type, UnOp, parse_quote_spanned};

use super::{Rewriter, hidden};

/// Returns the `Kind` variant for a numeric type, if it has one. `usize` and `isize` become `I32`.
pub(super) fn kind(ty: &Type) -> Option<Ident> {
    let name = match &*ty.to_token_stream().to_string() {
        "usize" | "isize" => "I32".to_owned(),
        name @ ("i32" | "u32" | "i64" | "f32" | "f64") => name.to_uppercase(),
        _ => return None,
    };
    Some(Ident::new(&name, ty.span()))
}

/// Returns whether the expression is a literal, possibly negated, or is named like a `const`.
pub(super) fn is_constant(expression: &Expr) -> bool {
    match expression {
        Expr::Lit(_) => true,
        Expr::Unary(unary) => {
            matches!(unary.op, UnOp::Neg(_)) && matches!(*unary.expr, Expr::Lit(_))
        }
        Expr::Path(path) => path
            .path
            .segments
            .last()
            .is_some_and(|last| !last.ident.to_string().contains(char::is_lowercase)),
        _ => false,
    }
}

impl Rewriter {
    /// Rewrites an expression that is used as an operand. A constant becomes part of the kernel's
    /// code.
    pub(super) fn operand(&mut self, expression: &Expr) -> Expr {
        let span = expression.span();
        match expression {
            Expr::Paren(inner) => self.operand(&inner.expr),
            Expr::Unary(minus) if is_constant(expression) => {
                let (syntax, magnitude) = (self.syntax(span), self.operand(&minus.expr));
                self.call(span, "unary", quote!(#syntax::Unary::Neg, #magnitude))
            }
            Expr::Lit(literal) => {
                let (digits, suffix, widest) = match &literal.lit {
                    Lit::Int(literal) if !literal.suffix().starts_with('f') => {
                        (literal.base10_digits(), literal.suffix(), "i64")
                    }
                    Lit::Int(literal) => (literal.base10_digits(), literal.suffix(), "f64"),
                    Lit::Float(literal) => (literal.base10_digits(), literal.suffix(), "f64"),
                    _ => return self.call(span, "constant", quote!(#literal)),
                };
                let number: Option<Lit> = syn::parse_str(&format!("{digits}{widest}")).ok();
                let constant = self.call(span, "constant", quote!(#number));
                match syn::parse_str(suffix) {
                    Ok(ty) => self.converted("typed", constant, &ty),
                    Err(_) => constant,
                }
            }
            _ if is_constant(expression) => self.call(span, "constant", quote!(#expression)),
            _ => self.rewritten(expression),
        }
    }

    pub(super) fn converted(&mut self, function: &str, value: Expr, ty: &Type) -> Expr {
        let syntax = self.syntax(value.span());
        match kind(ty) {
            Some(kind) => self.call(value.span(), function, quote!(#value, #syntax::Kind::#kind)),
            None => self.refuse(value, "a kernel's numbers are i32, u32, i64, f32 and f64"),
        }
    }

    /// Rewrites an expression that is indexed, is borrowed or has a method called on it.
    pub(super) fn place(&mut self, expression: &Expr) -> Expr {
        match self.variable(expression) {
            Some(name) => parse_quote_spanned!(name.span()=> #name.place()),
            None => self.rewritten(expression),
        }
    }

    pub(super) fn position(&mut self, index: &Expr) -> Expr {
        let span = index.span();
        let axes = match index {
            Expr::Array(array) => &array.elems,
            Expr::Tuple(tuple) => &tuple.elems,
            _ => {
                let index = self.operand(index);
                return self.call(span, "position", quote!(#index));
            }
        };
        let axes = Vec::from_iter(axes.iter().map(|axis| self.operand(axis)));
        let syntax = self.syntax(span);
        self.call(span, "position", quote!([#(#syntax::value(#axes)),*]))
    }

    /// Rewrites an assignment. `new` builds the value to store from an expression for the old value
    /// and from the name that holds the right-hand side.
    pub(super) fn assignment(
        &mut self,
        left: &Expr,
        right: &Expr,
        new: impl Fn(&Self, Expr, &Ident) -> Expr,
    ) -> Expr {
        let (span, right, [value, at]) =
            (left.span(), self.operand(right), ["value", "at"].map(hidden));
        if let Some(name) = self.variable(left) {
            let new = new(self, parse_quote_spanned!(span=> #name.get()), &value);
            return parse_quote_spanned!(span=> { let #value = #right; #name.set(#new) });
        }
        let Expr::Index(element) = left else {
            return self
                .refuse(left, "a kernel assigns only to a `let mut` variable, or to an element");
        };
        let (array, position) = (self.place(&element.expr), self.position(&element.index));
        let new = new(self, parse_quote_spanned!(span=> #array.load_at(&#at)), &value);
        parse_quote_spanned!(span=> {
            let (#value, #at) = (#right, #position);
            let #value = #new;
            #array.store_at(&#at, #value)
        })
    }

    pub(super) fn binary(&mut self, left: &Expr, op: BinOp, right: &Expr) -> Expr {
        let (span, symbol) = (op.span(), op.to_token_stream().to_string());
        match op {
            BinOp::And(_) => {
                return self
                    .branch(&parse_quote_spanned!(span=> if #left { #right } else { false }));
            }
            BinOp::Or(_) => {
                return self
                    .branch(&parse_quote_spanned!(span=> if #left { true } else { #right }));
            }
            _ => {}
        }
        const NAMES: [(&str, &str); 16] = [
            ("==", "Eq"),
            ("!=", "Eq"),
            ("<", "Lt"),
            (">", "Lt"),
            ("<=", "Le"),
            (">=", "Le"),
            ("+", "Add"),
            ("-", "Sub"),
            ("*", "Mul"),
            ("/", "Div"),
            ("%", "Rem"),
            ("&", "And"),
            ("|", "Or"),
            ("^", "Xor"),
            ("<<", "Shl"),
            (">>", "Shr"),
        ];
        let syntax = self.syntax(span);
        let named = |symbol: &str| {
            let name = Ident::new(NAMES.iter().find(|(known, _)| *known == symbol)?.1, span);
            Some(quote_spanned!(span=> #syntax::Binary::#name))
        };
        let Some(name) = named(&symbol) else {
            let name = named(symbol.trim_end_matches('='));
            return self.assignment(left, right, |this, old, value| {
                this.call(span, "binary", quote!(#name, #old, #value))
            });
        };
        let (a, b) = (self.operand(left), self.operand(right));
        let function = if matches!(op, BinOp::Gt(_) | BinOp::Ge(_)) { "swapped" } else { "binary" };
        let result = self.call(span, function, quote!(#name, #a, #b));
        match op {
            BinOp::Ne(_) => self.call(span, "unary", quote!(#syntax::Unary::Not, #result)),
            _ => result,
        }
    }
}
