//! Adding low-rank adapters to a model, training only them, and saving, loading and merging them.

use std::collections::BTreeMap;

use overdub::checkpoint::{self, Reader};
use overdub::lora::{self, Lora};
use overdub::nn::{Linear, Relu, Sequential};
use overdub::optim::AdamW;
use overdub::prelude::*;
use overdub::random::{self, Generator};
use overdub::{graph, loss};

use crate::{assert_fails, assert_near, ones, values};

const RATE: f64 = 0.02;
const STEPS: usize = 60;
const ADAPTERS: [&str; 4] =
    ["0.lora_A.weight", "0.lora_B.weight", "2.lora_A.weight", "2.lora_B.weight"];

/// A network whose first and third layers are linear, and a batch for it.
fn base() -> Result<(Sequential, Tensor)> {
    Generator::new(0).scope(|| {
        let net = Sequential::new().then(Linear::new(5, 7)?).then(Relu).then(Linear::new(7, 3)?);
        Ok((net, random::normal([4, 5], DType::F32)?))
    })
}

/// One step towards giving ones.
fn step(model: &mut Frozen<Sequential>, optimizer: &mut AdamW, x: &Tensor) -> Result<()> {
    let gradients = grad(model, |model| loss::mse(&model.forward(x)?, &ones([4, 3]))?.mean())?;
    optimizer.step(model, &gradients)
}

/// Trains the model, and returns its optimiser's state.
fn train(model: &mut Frozen<Sequential>, x: &Tensor) -> Result<BTreeMap<String, Tensor>> {
    let mut optimizer = AdamW::new(RATE);
    (0..STEPS).try_for_each(|_| step(model, &mut optimizer, x))?;
    optimizer.state()?.tensors()
}

#[test]
fn adapters_start_by_changing_nothing_and_are_all_that_is_trained() -> Result<()> {
    let (base, x) = base()?;
    let mut tuned = Generator::new(1).scope(|| Lora::new().add_to(&base, ["0", "2"]))?;
    assert_eq!(values(&tuned.forward(&x)?), values(&base.forward(&x)?));
    let initial = tuned.parameters()?;
    assert!(initial.keys().eq(ADAPTERS));
    assert_eq!(initial["0.lora_A.weight"].shape(), [8, 5]);
    // peft draws `A` uniformly within 1 / √inputs, which is 0.447.
    assert_near(&initial["0.lora_A.weight"].abs()?.max(..)?, &[0.42], 0.028);

    let state = train(&mut tuned, &x)?;
    assert_near(&tuned.forward(&x)?, &[1.0; 12], 0.15);
    for (path, before) in base.tensors()? {
        assert_eq!(values(&tuned.tensors()?[&path]), values(&before));
        assert!(state.keys().all(|name| !name.contains(&path)), "{:?}", state.keys());
    }
    assert!(state.keys().any(|name| name.contains(ADAPTERS[0])));
    Ok(())
}

#[test]
fn a_compiled_step_trains_as_an_eager_one_does() -> Result<()> {
    let (base, x) = base()?;
    let mut eager = Generator::new(1).scope(|| Lora::new().add_to(&base, ["*"]))?;
    let mut state = (eager.clone(), AdamW::new(RATE));
    let compiled =
        overdub::compile_mut(|(model, optimizer): &mut (_, _), x| step(model, optimizer, x));
    (0..STEPS).try_for_each(|_| compiled.call(&mut state, &x))?;
    train(&mut eager, &x)?;
    assert_near(&state.0.forward(&x)?, &values(&eager.forward(&x)?), 1e-3);
    assert_eq!(values(&state.0.tensors()?["0.weight"]), values(&base.tensors()?["0.weight"]));
    Ok(())
}

#[test]
fn the_backward_pass_forms_no_gradient_of_a_frozen_weight() -> Result<()> {
    let (base, x) = base()?;
    let products_like_a_weight = |net: &Frozen<Sequential>| {
        let graph = graph::capture(net, |net| grad(net, |net| net.forward(&x)?.sum_all()))?;
        let products = graph.nodes().filter(|node| node.op().name().contains("matmul"));
        let sizes = products.flat_map(|node| node.outputs()).map(|y| y.shape().iter().product());
        Result::<_>::Ok(sizes.filter(|size: &usize| [5 * 7, 7 * 3].contains(size)).count())
    };
    assert_eq!(products_like_a_weight(&Frozen::except(base.clone(), ["*"])?)?, 2);
    assert_eq!(products_like_a_weight(&Lora::new().rank(2).add_to(&base, ["*"])?)?, 0);
    Ok(())
}

#[test]
fn a_file_holds_only_what_was_trained_and_restores_the_options() -> Result<()> {
    let ((base, x), folder) = (base()?, tempfile::tempdir()?);
    let (path, options) = (folder.path().join("a.safetensors"), Lora::new().rank(2).alpha(5.0));
    let mut tuned = options.add_to(&base, ["*"])?;
    train(&mut tuned, &x)?;
    lora::save(&path, &tuned)?;
    assert!(Reader::open(&path)?.tensors()?.keys().eq(ADAPTERS));
    let (loaded, expected) = (lora::load(&path, &base)?, values(&tuned.forward(&x)?));
    assert_eq!(values(&loaded.forward(&x)?), expected);
    assert!(loaded.parameters()?.keys().eq(ADAPTERS));

    let merged = lora::merge(&loaded)?;
    assert_near(&merged.forward(&x)?, &expected, 1e-5);
    assert!(merged.parameters()?.keys().eq(base.tensors()?.keys()));

    // A head that is trained in full goes in the file too.
    let mut tuned = Frozen::except(options.add_to(&base, ["0"])?.into_inner(), ["*.lora_*", "2"])?;
    train(&mut tuned, &x)?;
    lora::save(&path, &tuned)?;
    assert_eq!(values(&lora::load(&path, &base)?.forward(&x)?), values(&tuned.forward(&x)?));
    Ok(())
}

#[test]
fn dropout_acts_only_on_the_adapter_and_only_in_training() -> Result<()> {
    let (base, x) = base()?;
    let mut tuned = Lora::new().dropout(1.0).add_to(&base, ["*"])?;
    train(&mut tuned, &x)?;
    assert_ne!(values(&tuned.forward(&x)?), values(&base.forward(&x)?));
    assert_eq!(values(&training(|| tuned.forward(&x))?), values(&base.forward(&x)?));
    Ok(())
}

#[test]
fn adapters_of_sixteen_bit_weights_are_f32() -> Result<()> {
    let (base, x) = base()?.cast_floats(DType::BF16)?;
    let tuned = Lora::new().add_to(&base, ["*"])?;
    assert!(tuned.parameters()?.values().all(|matrix| matrix.dtype() == DType::F32));
    assert_eq!(tuned.forward(&x)?.dtype(), DType::BF16);
    assert!(lora::merge(&tuned)?.tensors()?.values().all(|weight| weight.dtype() == DType::BF16));
    Ok(())
}

#[test]
fn a_tied_layer_gets_one_adapter() -> Result<()> {
    let layer = Tied::new(Linear::new(2, 2)?);
    let tuned = Lora::new().add_to(&(layer.clone(), layer), ["*"])?;
    assert!(tuned.parameters()?.keys().eq(&ADAPTERS[..2]));
    assert_eq!(tuned.1.tensors()?.len(), 4);
    Ok(())
}

#[test]
fn mistakes_are_named() -> Result<()> {
    let ((base, _), folder) = (base()?, tempfile::tempdir()?);
    let options = Lora::new();
    assert_fails(options.add_to(&base, ["0", "1"]), "no linear layer at `1`");
    assert_fails(options.add_to(&base, [""; 0]), "at least one linear layer");
    assert_fails(options.rank(0).add_to(&base, ["0"]), "the rank must be at least 1");
    assert_fails(options.add_to(&Frozen::new(base.clone()), ["0"]), "would never be trained");
    let tuned = options.add_to(&base, ["2"])?;
    assert_fails(options.add_to(&tuned, ["*"]), "`2` already has an adapter");
    assert_fails(lora::merge(&Frozen::new(base.clone())), "has no adapters");

    let path = folder.path().join("a.safetensors");
    assert_fails(lora::save(&path, &base), "has no adapters");
    lora::save(&path, &tuned)?;
    assert_fails(lora::load(&path, &Linear::new(7, 3)?), "it adapts `2`");
    let mut wider = base.clone();
    wider.replace(2, Linear::new(7, 4)?)?;
    assert_fails(lora::load(&path, &wider), "`2.lora_B.weight` is f32[3, 8], not f32[4, 8]");

    checkpoint::save(&path, &tuned.parameters()?)?;
    assert_fails(lora::load(&path, &base), "it lacks its adapters' options");
    let false_rank = r#"{"2": {"rank": 1000000000000, "alpha": 8, "dropout": 0}}"#;
    for (note, part) in [("[", "are damaged"), (false_rank, "doesn't fit the model")] {
        let notes = BTreeMap::from([("lora".to_owned(), note.to_owned())]);
        checkpoint::save_with_notes(&path, &tuned.parameters()?, &notes)?;
        assert_fails(lora::load(&path, &base), part);
    }
    Ok(())
}
