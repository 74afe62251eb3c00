//! Wrappers and adaptors written outside the library, and the rules of models.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering;

use overdub::adapt::Role;
use overdub::optim::Sgd;
use overdub::{State, checkpoint, nn};

use crate::*;

#[derive(Adapt)]
struct Transposed<T>(T);

#[derive(Adapt)]
struct Scaled<T> {
    inner: T,
    factor: f32,
    #[adapt(skip)]
    created: std::time::Instant,
}

#[derive(Adapt)]
enum Tree<T> {
    Empty,
    Leaf { r#type: T },
    Fork(Box<Tree<T>>, Box<Self>),
}

#[test]
fn an_adaptor_reaches_every_tensor_through_any_nesting_with_its_path_and_role() -> Result<()> {
    let x = scalar(1.0);
    let model = (
        Scaled {
            inner: Transposed(Some(x.clone())),
            factor: 2.0,
            created: std::time::Instant::now(),
        },
        Tree::Fork(
            Box::new(Tree::Empty),
            Box::new(Tree::Leaf { r#type: [Frozen::new(x.clone())] }),
        ),
        HashMap::from([("b", State::new(x.clone())), ("a", State::new(x.clone()))]),
        BTreeMap::from([(7, vec![x.cast(DType::I32)?])]),
        Box::new(nn::Linear::new(1, 1)?.without_bias()) as Box<dyn Layer>,
    );
    let mut visits = Vec::new();
    let tripled = model.adapt(|leaf| {
        visits.push((leaf.path().to_owned(), leaf.role()));
        leaf.tensor() * 3
    })?;
    let paths = ["0.inner", "1.1.type.0", "2.a", "2.b", "3.7.0", "4.weight"].map(str::to_owned);
    let roles =
        [Role::Parameter, Role::Frozen, Role::State, Role::State, Role::Discrete, Role::Parameter];
    assert_eq!(visits, paths.into_iter().zip(roles).collect::<Vec<_>>());
    assert_eq!((tripled.0.factor, tripled.0.created), (2.0, model.0.created));
    assert_eq!(
        [tripled.0.inner.0.unwrap(), tripled.2["a"].get()?].each_ref().map(values),
        [[3.0], [3.0]]
    );
    assert_eq!(values(&model.2["a"].get()?), [1.0]);
    Ok(())
}

#[test]
fn a_tied_tensor_is_moved_saved_and_updated_once() -> Result<()> {
    let (folder, w) = (tempfile::tempdir()?, Tied::new(scalar(1.0)));
    let (path, model) = (folder.path().join("tied"), (w.clone(), w).to(&toy_backend::device())?);
    checkpoint::save(&path, &model)?;
    assert!(checkpoint::Reader::open(&path)?.tensors()?.keys().eq(["0"]));
    let mut model = checkpoint::load(&path, &model)?;
    let (earlier, gradients) = (model.clone(), grad(&model, |(a, b)| &**a + &**b)?);
    Sgd::new(0.1).step(&mut model, &gradients)?;
    assert!(std::ptr::eq::<Tensor>(&*model.0, &*model.1));
    assert_eq!((values(&model.1), values(&earlier.1)), (vec![0.8], vec![1.0]));
    Ok(())
}

#[test]
fn ties_that_could_not_hold_are_errors() -> Result<()> {
    let w = Tied::new(scalar(1.0));
    assert!(
        (w.clone(), Frozen::new(w))
            .tensors()
            .unwrap_err()
            .to_string()
            .contains("frozen in only some")
    );
    assert!(
        Tied::new(nn::BatchNorm::new(1)?)
            .tensors()
            .unwrap_err()
            .to_string()
            .contains("can't be tied")
    );
    Ok(())
}

#[test]
fn clones_of_a_layer_train_apart() -> Result<()> {
    let mut layer = nn::Linear::new(1, 1)?.without_bias();
    layer.weight = ones([1, 1]);
    let (mut layers, x) = (vec![layer; 3], ones([1, 1]));
    let gradients =
        grad(&layers, |l| l[0].forward(&x) + (l[1].forward(&x)? * 2)? + (l[2].forward(&x)? * 3)?)?;
    Sgd::new(0.25).step(&mut layers, &gradients)?;
    assert_eq!(
        layers.iter().flat_map(|layer| values(&layer.weight)).collect::<Vec<_>>(),
        [0.75, 0.5, 0.25]
    );
    Ok(())
}

#[test]
fn views_move_as_views_of_one_copy() -> Result<()> {
    let toy = toy_backend::Toy::default();
    let (uploads, x) = (toy.uploads.clone(), tensor(&[1.0, 2.0, 3.0, 4.0], [2, 2]));
    let (whole, row, flipped) =
        (x.clone(), x.slice(0, 1..)?, x.transpose(0, 1)?).to(&Device::new(toy))?;
    assert_eq!(uploads.load(Ordering::Relaxed), 1);
    assert!(row.storage().is(whole.storage()) && flipped.storage().is(whole.storage()));
    assert_eq!((values(&row), values(&flipped)), (vec![3.0, 4.0], vec![1.0, 3.0, 2.0, 4.0]));
    assert_eq!(row.to(&Device::cpu())?.storage().len(), 2);
    Ok(())
}

#[test]
fn a_moved_parameter_trains_beside_a_frozen_one() -> Result<()> {
    for device in &devices() {
        let mut model = (scalar(1.0), Frozen::new(scalar(1.0))).to(device)?;
        let gradients = grad(&model, |(w, frozen)| w * w * &**frozen)?;
        Sgd::new(0.1).step(&mut model, &gradients)?;
        assert_eq!([&model.0, &model.1, &gradients.1].map(values), [[0.8], [1.0], [0.0]]);
    }
    Ok(())
}

#[test]
fn leaves_without_a_gradient_hold_broadcast_zeros() -> Result<()> {
    let x = vector(&[1.0, 2.0]);
    let model = (x.clone(), Frozen::new(x.clone()), State::new(x.clone()), x.cast(DType::I64)?, x);
    let gradients =
        grad(&model, |(used, frozen, state, ..)| (used * &**frozen * state.get()?)?.sum_all())?;
    assert_eq!(values(&gradients.0), [1.0, 4.0]);
    for zeros in gradients.tensors()?.values().skip(1) {
        assert_eq!((values(&zeros.cast(DType::F32)?), zeros.strides()), (vec![0.0; 2], &[0][..]));
    }
    Ok(())
}

#[test]
fn casting_a_model_leaves_indices_and_masks_alone() -> Result<()> {
    let indices = Tensor::from_vec(vec![2049i64, 16_777_217], [2])?;
    let model = (Tensor::ones([2], DType::F64)?, indices.clone(), indices.gt(5000)?);
    let (weights, indices, mask) = model.cast_floats(DType::F32)?;
    assert_eq!(values(&weights), [1.0; 2]);
    assert_eq!(
        (indices.to_vec::<i64>()?, mask.to_vec::<bool>()?),
        (vec![2049, 16_777_217], vec![false, true])
    );
    Ok(())
}

#[test]
fn running_state_is_shared_only_with_a_derivatives_closure_and_frozen_never_moves() -> Result<()> {
    let (norm, x) = (nn::BatchNorm::new(1)?, tensor(&[1.0, 3.0], [2, 1]));
    let (clone, moved, frozen) =
        (norm.clone(), norm.to(&Device::cpu())?, Frozen::new(norm.clone()));
    training(|| grad(&norm, |norm| norm.forward(&x)?.sum_all()))?;
    training(|| grad(&frozen, |frozen| (**frozen).forward(&x)?.sum_all()))?;
    let mean = |norm: &nn::BatchNorm| values(&norm.running_mean.get().unwrap())[0];
    assert_eq!([&norm, &clone, &moved, &frozen].map(mean), [0.2, 0.0, 0.0, 0.0]);
    let thawed = frozen.into_inner();
    training(|| thawed.forward(&x))?;
    assert_eq!(mean(&thawed), 0.2);
    Ok(())
}

#[test]
fn freezing_by_path_stops_the_gradients_and_the_state_of_those_parts_alone() -> Result<()> {
    let norms = vec![overdub::nn::BatchNorm::new(1)?; 11];
    let model = (scalar(1.0), Frozen::only(norms, ["1", "2.bias"])?);
    let x = tensor(&[1.0, 3.0], [2, 1]);
    let (_, gradients) = training(|| {
        grad(&model, |(_, norms)| {
            overdub::ops::stack(Vec::from_iter(norms.iter().flat_map(|norm| norm.forward(&x))), 0)?
                .sum_all()
        })
    })?;
    for (place, slope, mean) in [(0, 2.0, 0.2), (1, 0.0, 0.0), (2, 0.0, 0.2), (10, 2.0, 0.2)] {
        assert_near(&gradients[place].bias, &[slope], 1e-6);
        assert_near(&model.1[place].running_mean.get()?, &[mean], 1e-6);
    }
    assert!(!model.1.into_inner()[1].running_mean.is_frozen());

    let tied = Tied::new(scalar(1.0));
    for (path, cause) in [("0", "only some of its tied places"), ("2", "no tensor at `2`")] {
        let error = Frozen::only([tied.clone(), tied.clone()], [path]).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}
