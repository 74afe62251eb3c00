//! Random rounding, and the digits that survive it.

use overdub::contexts::rounding::Rounding;

use crate::*;

#[test]
fn a_one_pass_variance_is_exposed_and_the_two_pass_one_is_cleared() -> Result<()> {
    for (bits, mean, [most, least]) in [(24, 1000, [2.0, 4.0]), (8, 16, [0.7, 1.5])] {
        let x = (normal(0, [500]) + mean)?;
        let both = || Ok(((x.square()?.mean(0) - x.mean(0)?.square()?)?, x.var(0, 0)?));
        let (one_pass, two_pass) = Rounding::new(bits).digits(20, both)?;
        assert!(
            values(&one_pass)[0] < most && values(&two_pass)[0] > least,
            "{one_pass} {two_pass}"
        );
    }
    Ok(())
}

#[test]
fn a_value_goes_to_one_of_its_neighbours_without_bias() -> Result<()> {
    let x = vector(&[1.0 + 1.0 / 512.0, -3.0, f32::INFINITY, 0.0]);
    let all = (0..2000)
        .map(|seed| within(Rounding::new(8).seed(seed), || x.abs()).map(|y| values(&y)))
        .collect::<Result<Vec<_>>>()?;
    assert!(
        all.iter().all(
            |y| [1.0, 1.0 + 1.0 / 128.0].contains(&y[0]) && y[1..] == [3.0, f64::INFINITY, 0.0]
        )
    );
    assert!((440..560).contains(&all.iter().filter(|y| y[0] > 1.0).count()));
    assert_refused(within(Rounding::new(0), || x.abs()), ErrorKind::Invalid, &["1 to 49 bits"]);
    Ok(())
}

#[test]
fn gradients_pass_through_it_on_either_side_of_grad() -> Result<()> {
    let (net, images, rounding) = (small_network()?, normal(0, [3, 2, 8, 8]), Rounding::new(18));
    let expected = &grad(&net, |net| loss(net, &images))?.tensors()?["4.weight"];
    let inside = grad(&net, |net| within(rounding, || loss(net, &images)))?;
    for found in [inside, within(rounding, || grad(&net, |net| loss(net, &images)))?] {
        let off = (&found.tensors()?["4.weight"] - expected)?.abs()?.max(..)?.item::<f32>()?;
        assert!(0.0 < off && off < 1e-3, "{off}");
    }
    Ok(())
}
