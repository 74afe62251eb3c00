//! `math!`, which wraps each operand of a formula in a term, so that Rust's own operators can
//! evaluate it.

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::quote;

/// Expands a formula. `root` is the path of the crate that has `math::Term`.
pub(crate) fn expand(root: &TokenTree, formula: TokenStream) -> TokenStream {
    let terms = terms(root, formula);
    quote!((|| -> #root::Result<#root::Tensor> {
        use #root::math::IntoTerm as _;
        (#terms).finish()
    })())
}

fn terms(root: &TokenTree, formula: TokenStream) -> TokenStream {
    let (mut expanded, mut operand) = (TokenStream::new(), Vec::new());
    for token in formula {
        let operator = if let TokenTree::Punct(punct) = &token { punct.as_char() } else { ' ' };
        // A `*` in front of an operand is a dereference, so it stays part of the operand.
        if operator == '-' || ("+*/".contains(operator) && !operand.is_empty()) {
            expanded.extend(term(root, &std::mem::take(&mut operand)).into_iter().chain([token]));
        } else {
            operand.push(token);
        }
    }
    expanded.extend(term(root, &operand));
    expanded
}

fn term(root: &TokenTree, operand: &[TokenTree]) -> TokenStream {
    let has_operator = |inner: TokenStream| {
        inner.into_iter().any(
            |token| matches!(token, TokenTree::Punct(punct) if "+-*/".contains(punct.as_char())),
        )
    };
    match operand {
        [] => TokenStream::new(),
        [TokenTree::Group(group), rest @ ..]
            if group.delimiter() == Delimiter::Parenthesis && has_operator(group.stream()) =>
        {
            let inner = terms(root, group.stream());
            match rest {
                [] => quote!((#inner)),
                _ => quote!(((#inner).finish()? #(#rest)*).into_term()),
            }
        }
        _ => quote!((#(#operand)*).into_term()),
    }
}
