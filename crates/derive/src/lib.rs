//! The procedural macros of Overdub. Use them through the `overdub` crate.
#![forbid(unsafe_code)]

#[cfg(feature = "kernel")]
mod kernel;
mod math;

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{
    Attribute, Data, DeriveInput, Error, Fields, Generics, Ident, LitStr, Path, parse_quote,
};

/// Derives `Adapt`, which rebuilds a struct or an enum from its adapted fields.
///
/// | Attribute | On | Effect |
/// |---|---|---|
/// | `#[adapt(skip)]` | a field | It is cloned, and no adaptor sees inside it. `compile` compares it by `==`. |
/// | `#[adapt(crate = "path")]` | the type | Replaces `::overdub` in the generated code |
#[proc_macro_derive(Adapt, attributes(adapt))]
pub fn derive_adapt(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let input = syn::parse_macro_input!(input as DeriveInput);
    expand(&input).unwrap_or_else(Error::into_compile_error).into()
}

/// The body of `overdub::math!`. It takes the crate's path, and then the formula.
#[doc(hidden)]
#[proc_macro]
pub fn math(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let mut tokens = TokenStream::from(input).into_iter();
    tokens.next().map(|root| math::expand(&root, tokens.collect())).unwrap_or_default().into()
}

/// Makes a function, or each function in an `impl`, part of a GPU kernel. Such functions call each
/// other as usual.
///
/// The function runs on the host at each launch, with a `Value` for each number that only a thread
/// will know. Every operator gives a `Value`, and anything else, such as `x.shape()` or a `match`,
/// is plain Rust on the host.
///
/// | Rust | In a kernel |
/// |---|---|
/// | Operators, `as`, and literals | As in Rust, on `bool`, `i32`, `u32`, `i64`, `f32` and `f64`. Integers wrap, and `usize` is `i32`. |
/// | `x[i]`, `x[[i, j]]` | An element of a tensor by its row-major index, or by its axes. It is checked. |
/// | `let mut x`, `let mut x = [0.0; 8]` | A thread's own variable or array |
/// | `if`, `&&`, <code>\|\|</code> | A branch. If the host knows the condition, only one arm is compiled. |
/// | `for` over a range, `step_by`, `while`, `loop`, `break`, `continue` | A loop on the device |
/// | `#[unroll] for`, and `for` over anything else | A copy of the body for each item |
/// | `return` | At the end of an outermost `if` that has no `else` |
/// | `unsafe { … }` | Indices and divisors in it aren't checked, and must be sound |
///
/// Macros other than `matches!`, labels, `?` and assignments to fields are compile errors.
/// `#[kernel(crate = "path")]` replaces `::overdub::gpu` in the generated code.
#[cfg(feature = "kernel")]
#[proc_macro_attribute]
pub fn kernel(
    options: proc_macro::TokenStream,
    item: proc_macro::TokenStream,
) -> proc_macro::TokenStream {
    let mut root = parse_quote!(::overdub::gpu);
    let parser = syn::meta::parser(|meta| read_crate(&meta, &mut root));
    syn::parse_macro_input!(options with parser);
    let item = syn::parse_macro_input!(item as syn::Item);
    kernel::expand(&root, item).unwrap_or_else(Error::into_compile_error).into()
}

fn expand(input: &DeriveInput) -> syn::Result<TokenStream> {
    let root = crate_path(&input.attrs)?;
    let mut generics = input.generics.clone();
    let arms = match &input.data {
        Data::Struct(data) => {
            vec![arm(&quote!(Self), &data.fields, &root, &input.ident, &mut generics)?]
        }
        Data::Enum(data) => {
            let arms = data.variants.iter().map(|variant| {
                let name = &variant.ident;
                arm(&quote!(Self::#name), &variant.fields, &root, &input.ident, &mut generics)
            });
            arms.collect::<syn::Result<_>>()?
        }
        Data::Union(_) => return Err(Error::new(input.span(), "a union can't derive `Adapt`")),
    };
    let name = &input.ident;
    let (parameters, arguments, bounds) = generics.split_for_impl();
    Ok(quote! {
        #[automatically_derived]
        impl #parameters #root::Adapt for #name #arguments #bounds {
            fn rebuild(&self, __walk: &mut #root::adapt::Walk<'_>) -> #root::Result<Self> {
                __walk.named(::core::stringify!(#name));
                match *self { #(#arms)* }
            }
        }
    })
}

/// Returns the match arm that rebuilds one struct or variant, and adds to `generics` the bounds
/// that its fields need.
fn arm(
    constructor: &TokenStream,
    fields: &Fields,
    root: &Path,
    type_name: &Ident,
    generics: &mut Generics,
) -> syn::Result<TokenStream> {
    let members: Vec<_> = fields.members().collect();
    let bindings: Vec<_> = (0..fields.len()).map(|i| format_ident!("__field{i}")).collect();
    let mut values = Vec::new();
    for (index, (field, binding)) in fields.iter().zip(&bindings).enumerate() {
        let (skip, ty) = (is_skipped(&field.attrs)?, &field.ty);
        let bound = if skip { quote!(::core::clone::Clone) } else { quote!(#root::Adapt) };
        let mentions = |name: &Ident| mentions(ty.to_token_stream(), name);
        // A recursive field gets no bound, because proving that bound would be circular.
        let recursive = mentions(type_name) || mentions(&format_ident!("Self"));
        if !recursive && generics.type_params().any(|parameter| mentions(&parameter.ident)) {
            generics.make_where_clause().predicates.push(parse_quote!(#ty: #bound));
        }

        let name = field.ident.as_ref().map_or(index.to_string(), Ident::to_string);
        let name = name.trim_start_matches("r#");
        let walk = format_ident!("__walk");
        values.push(match fields {
            _ if skip => {
                let label = format!("{type_name}::{name}");
                let tell = quote! {
                    use #root::adapt::skipped::Fallback as _;
                    let __skipped = #root::adapt::skipped::Field(#binding, #label);
                    __skipped.compare(#walk);
                    __skipped.describe(#walk);
                };
                quote_spanned!(ty.span()=> { #tell ::core::clone::Clone::clone(#binding) })
            }
            Fields::Unnamed(_) if fields.len() == 1 => {
                quote_spanned!(ty.span()=> #walk.inner::<#ty>(#binding)?)
            }
            _ => quote_spanned!(ty.span()=> #walk.field::<#ty>(&#name, #binding)?),
        });
    }
    Ok(quote! {
        #constructor { #(#members: ref #bindings),* } => {
            __walk.hashed(&::core::stringify!(#constructor));
            ::core::result::Result::Ok(#constructor { #(#members: #values),* })
        }
    })
}

fn mentions(tokens: TokenStream, name: &Ident) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => ident == *name,
        TokenTree::Group(group) => mentions(group.stream(), name),
        _ => false,
    })
}

fn crate_path(attributes: &[Attribute]) -> syn::Result<Path> {
    let mut path = parse_quote!(::overdub);
    for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident("adapt")) {
        attribute.parse_nested_meta(|meta| read_crate(&meta, &mut path))?;
    }
    Ok(path)
}

fn read_crate(meta: &syn::meta::ParseNestedMeta<'_>, path: &mut Path) -> syn::Result<()> {
    if !meta.path.is_ident("crate") {
        return Err(meta.error("the only option here is `crate = \"path\"`"));
    }
    *path = meta.value()?.parse::<LitStr>()?.parse()?;
    Ok(())
}

fn is_skipped(attributes: &[Attribute]) -> syn::Result<bool> {
    let mut skip = false;
    for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident("adapt")) {
        attribute.parse_nested_meta(|meta| {
            skip = meta.path.is_ident("skip");
            if skip { Ok(()) } else { Err(meta.error("a field takes only `#[adapt(skip)]`")) }
        })?;
    }
    Ok(skip)
}
