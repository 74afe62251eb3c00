//! What is reused, and what never is.

use std::sync::Arc;

use overdub::State;
use overdub::contexts::memoize::Memoize;
use overdub::contexts::profile::{By, Profile};

use crate::*;

fn calls(profile: &Profile, name: &str) -> u64 {
    profile.table(By::Op).rows.iter().filter(|row| row.name == name).map(|row| row.calls).sum()
}

#[test]
fn a_frozen_backbone_runs_once_and_the_gradients_are_unchanged() -> Result<()> {
    let model = (Frozen::new(small_network()?), Generator::new(2).scope(|| nn::Linear::new(3, 3))?);
    let step =
        |images: &Tensor| grad(&model, |(backbone, head)| loss(head, &backbone.forward(images)?));
    let (images, expected) = (normal(0, [3, 2, 8, 8]), bytes(&step(&normal(0, [3, 2, 8, 8]))?));
    for (is_inside, by_value, convs) in
        [(false, false, 2), (true, false, 2), (false, true, 1), (true, true, 1)]
    {
        let memoize = Arc::new(if by_value {
            Memoize::new(1 << 24).by_value()
        } else {
            Memoize::new(1 << 24)
        });
        let profile = Arc::new(Profile::new());
        for images in [&images, &images, &images, &normal(0, [3, 2, 8, 8])] {
            let inside = || {
                grad(&model, |(backbone, head)| {
                    within(memoize.clone(), || loss(head, &backbone.forward(images)?))
                })
            };
            let gradients = within(profile.clone(), || {
                if is_inside { inside() } else { within(memoize.clone(), || step(images)) }
            })?;
            assert!(bytes(&gradients) == expected);
        }
        assert_eq!(calls(&profile, "conv"), convs);
    }
    Ok(())
}

#[test]
fn random_ops_and_state_always_run() -> Result<()> {
    let (x, count, memoize) =
        (normal(0, [64]), State::new(vector(&[0.0])), Arc::new(Memoize::new(1 << 20).by_value()));
    let step = || count.set(&(count.get()? + 1)?).and_then(|()| ops::dropout(&x, 0.5));
    let [first, second] = within(memoize.clone(), || [step(), step()]);
    assert!(bytes(&first?) != bytes(&second?) && values(&count.get()?) == [2.0]);
    let (profile, seeded) =
        (Arc::new(Profile::new()), || Generator::new(0).scope(|| random::uniform([3], DType::F32)));
    within(profile.clone(), || within(memoize, || seeded().and(seeded())))?;
    assert_eq!(calls(&profile, "uniform"), 2);
    Ok(())
}

#[test]
fn the_cache_keeps_to_its_bytes_and_drops_what_was_used_longest_ago() -> Result<()> {
    let (x, memoize) = (normal(0, [1000]), Arc::new(Memoize::new(14_000)));
    let functions = [Tensor::sin, Tensor::cos, Tensor::sin, Tensor::exp, Tensor::sin, Tensor::cos];
    let run = |function: fn(&Tensor) -> Result<Tensor>| {
        within(memoize.clone(), || function(&x)).map(|_| memoize.hits())
    };
    assert_eq!(functions.into_iter().map(run).collect::<Result<Vec<_>>>()?, [0, 0, 1, 1, 2, 2]);
    assert_eq!(memoize.bytes(), 3 * 4000 + 2 * 512);
    Ok(())
}
