//! Verdicts and an optimum, against CVXPY's. `tools/convexity.py` has the same expressions.

use overdub::contexts::convexity::{Curvature, Monotonicity, Sign, analyze, minimize};

use crate::*;

const CVXPY: &str = include_str!("../fixtures/cvxpy.txt");

fn cvxpy(name: &str) -> &'static str {
    CVXPY.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap()
}

fn sines(shape: [usize; 2]) -> Result<Tensor> {
    Tensor::arange(shape[0] * shape[1])?.cast(DType::F64)?.square()?.sin()?.reshape(shape)
}

fn mixed(x: &Tensor) -> Result<Tensor> {
    sines([3, 4])?.matmul(x)
}

fn offset() -> Result<Tensor> {
    Tensor::from_vec(vec![1.0, -2.0, 0.5f64], [3])
}

type Function = fn(&Tensor) -> Result<Tensor>;

const EXPRESSIONS: [(&str, Function); 30] = [
    ("affine", |x| mixed(x)? + offset()),
    ("square", |x| x.square()),
    ("least squares", |x| (mixed(x)? - offset())?.square()?.sum(0)),
    ("norm", |x| (mixed(x)? - offset())?.norm(0)),
    ("l1", |x| x.abs()?.sum(0)),
    ("max", |x| x.max(0)),
    ("min", |x| mixed(x)?.min(0)),
    ("exp", |x| x.exp()),
    ("log", |x| x.log()),
    ("sqrt", |x| x.sqrt()),
    ("logsumexp", |x| mixed(x)?.logsumexp(0)),
    ("softplus", |x| x.softplus()),
    ("hinge", |x| (1.0 - mixed(x)?)?.relu()?.sum(0)),
    ("negated norm", |x| 0.0 - x.norm(0)?),
    ("exp of square", |x| x.square()?.exp()),
    ("exp of negated square", |x| (-x.square()?)?.exp()),
    ("square of relu", |x| x.relu()?.square()),
    ("square of a shifted square", |x| (x.square()? - 1)?.square()),
    ("square of negated exp", |x| (-x.exp()?)?.square()),
    ("log of min", |x| x.minimum(2)?.log()),
    ("log of abs", |x| x.abs()?.log()),
    ("sqrt of log", |x| x.log()?.sqrt()),
    ("convex less concave", |x| x.exp()? - x.log()),
    ("convex less convex", |x| x.exp()? - x.square()),
    ("product", |x| x * (x + 1)),
    ("mixed weights", |x| mixed(&x.exp()?)),
    ("positive weights", |x| sines([3, 4])?.abs()?.matmul(&x.exp()?)),
    ("maximum of convex", |x| x.abs()?.maximum(-x.sqrt()?)),
    ("fourth power", |x| x.pow(4)),
    ("inverse of sqrt", |x| 1.0 / x.sqrt()?),
];

#[test]
fn thirty_verdicts_agree_with_cvxpys() -> Result<()> {
    for (name, function) in EXPRESSIONS {
        let verdict = analyze(&Tensor::zeros([4], DType::F64)?, Sign::Unknown, function)?;
        assert_eq!(format!("{} {}", verdict.curvature, verdict.sign), cvxpy(name), "{name}");
        assert_eq!(verdict.culprit.is_some(), verdict.curvature == Curvature::Unknown, "{name}");
    }
    Ok(())
}

#[test]
fn signs_and_slopes_decide_what_is_convex_on_only_one_side() -> Result<()> {
    let judge = |sign, function: Function| {
        analyze(&vector(&[0.0]), sign, function)
            .map(|verdict| (verdict.curvature, verdict.monotonicity))
    };
    assert_eq!(
        judge(Sign::Nonnegative, |x| x.pow(3))?,
        (Curvature::Convex, Monotonicity::Nondecreasing)
    );
    assert_eq!(
        judge(Sign::Nonpositive, |x| x.pow(3))?,
        (Curvature::Concave, Monotonicity::Nondecreasing)
    );
    assert_eq!(
        judge(Sign::Unknown, |x| x.pow(3))?,
        (Curvature::Unknown, Monotonicity::Nondecreasing)
    );
    assert_eq!(
        judge(Sign::Nonnegative, |x| 1.0 / x)?,
        (Curvature::Convex, Monotonicity::Nonincreasing)
    );
    assert_eq!(judge(Sign::Unknown, |x| 1.0 / x)?, (Curvature::Unknown, Monotonicity::Unknown));
    assert_eq!(
        judge(Sign::Unknown, |x| x.exp()?.sum(0)?.log())?,
        (Curvature::Convex, Monotonicity::Nondecreasing)
    );
    assert_eq!(
        judge(Sign::Unknown, |x| ops::cross_entropy(&x.reshape([1, 1])?, &Tensor::arange(1)?))?.0,
        Curvature::Convex
    );
    Ok(())
}

#[test]
fn an_input_convex_network_is_certified_until_one_weight_turns_negative() -> Result<()> {
    let layer =
        |inputs, outputs| Generator::new(inputs as u64).scope(|| nn::Linear::new(inputs, outputs));
    let (first, skip, mut hidden, mut last) =
        (layer(3, 16)?, layer(3, 8)?, layer(16, 8)?, layer(8, 1)?);
    (hidden.weight, last.weight) = (hidden.weight.abs()?, last.weight.abs()?);
    let judge = |hidden: &nn::Linear| {
        let network = |x: &Tensor| {
            last.forward(
                &(hidden.forward(&first.forward(x)?.softplus()?)? + skip.forward(x))?
                    .leaky_relu(0.1)?,
            )
        };
        analyze(&normal(0, [5, 3]), Sign::Unknown, network)
    };
    assert_eq!(judge(&hidden)?.curvature, Curvature::Convex);
    hidden.weight =
        hidden.weight.eq(hidden.weight.max(..)?)?.select(&(-&hidden.weight)?, &hidden.weight)?;
    let culprit = judge(&hidden)?.culprit.unwrap();
    assert!(
        culprit.starts_with("`matmul` of convex and affine breaks the rules")
            && culprit.contains(file!()),
        "{culprit}"
    );
    Ok(())
}

#[test]
fn a_lasso_is_solved_to_cvxpys_optimum_and_what_is_not_convex_is_refused() -> Result<()> {
    let (features, start) = (sines([20, 8])?, Tensor::zeros([8], DType::F64)?);
    let noise = (Tensor::arange(20)?.cast(DType::F64)?.cos()? * 0.1)?;
    let targets = ((features.at(1, 0)? * 3)? - features.at(1, 3)? * 2 + noise)?;
    let lasso =
        |w: &Tensor| ((features.matmul(w) - &targets)?.square()?.sum(0)? / 2)? + w.abs()?.sum(0);
    let (weights, value) = minimize(&start, 5000, lasso)?;
    assert!((value - cvxpy("lasso").parse::<f64>().unwrap()).abs() < 1e-5, "{value}");
    assert_eq!(lasso(&weights)?.item::<f64>()?, value);
    let (far, _) = minimize(&vector(&[1.0]), 2000, |x| (x / 5000)? - x.log())?;
    assert!((values(&far)[0] - 5000.0).abs() < 20.0, "{far}");
    assert_refused(
        minimize(&start, 9, |x| x.sin()?.sum(0)),
        ErrorKind::Invalid,
        &["`sin` of affine has no known curvature"],
    );
    assert_refused(minimize(&start, 9, |x| x.sum(0)), ErrorKind::Invalid, &["falls without end"]);
    Ok(())
}
