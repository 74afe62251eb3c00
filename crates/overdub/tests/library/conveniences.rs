//! What people expect to be able to write, coming from PyTorch.

use overdub::checkpoint::{self, Reader};
use overdub::ops::Conv;
use overdub::random::{self, Generator};
use overdub::{math, nn, optim};

use super::*;

#[test]
fn a_formula_follows_the_usual_precedence_and_borrows_its_tensors() -> Result<()> {
    let (a, b, count) = (vector(&[1.0, 2.0]), &vector(&[4.0, 8.0]), 4usize);
    assert_eq!(values(&math!(a * 2.0 + 1.0)?), [3.0, 5.0]);
    assert_eq!(values(&math!(1 / 2 * -a - b / count * (a + 1))?), [-2.5, -7.0]);
    assert_eq!(values(&math!((b - a - 2).square() / a.dim(0)? + a.sum_all())?), [3.5, 11.0]);
    assert_eq!(values(&grad(&a, |a| math!(3 * a * a)?.sum_all())?), [6.0, 12.0]);
    let error = math!(2 * (a + ones([3])) - 1).unwrap_err().to_string();
    assert!(error.contains("don't broadcast") && error.contains(file!()), "{error}");
    Ok(())
}

#[test]
fn positions_count_from_the_end_and_one_size_may_be_left_out() -> Result<()> {
    let (x, vocabulary) = (tensor(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [1, 3, 2]), 2usize);
    assert_eq!(values(&x.at(1, -1)?), [5.0, 6.0]);
    assert_eq!(values(&x.slice(1, -3..-1)?), [1.0, 2.0, 3.0, 4.0]);
    assert_eq!(
        [x.reshape((-1, vocabulary))?.shape(), x.reshape([2, -1])?.shape()],
        [[3, 2], [2, 3]]
    );
    for (outcome, cause) in [
        (x.at(1, -4), "isn't within 0..3"),
        (x.slice(1, ..x.dim(1)? - 4), "0..-1 isn't within 0..3"),
        (x.reshape([-1, -1]), "only one of the sizes"),
        (x.reshape([-1, 4]), "no one size in place of the -1"),
        (x.reshape([-2, -3]), "can't be negative"),
    ] {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}

#[test]
fn masks_have_logical_operators_and_floats_do_not() -> Result<()> {
    let x = vector(&[0.0, 1.0, 2.0, 3.0]);
    let (big, odd) = (x.gt(1)?, x.fmod(2)?.eq(1)?);
    let picked = |mask: Result<Tensor>| values(&x.masked(&mask.unwrap()).unwrap());
    assert_eq!(
        [picked(&big & &odd), picked(&big ^ &odd), picked(!&big)],
        [&[3.0][..], &[1.0, 2.0], &[0.0, 1.0]]
    );
    assert_eq!(picked(big | odd), [1.0, 2.0, 3.0]);
    assert!((&x & &x).unwrap_err().to_string().contains("expected bool"));
    Ok(())
}

#[derive(Clone, Adapt)]
struct Adapted {
    base: nn::Linear,
    lora_down: Tensor,
    lora_up: Tensor,
}

impl Layer for Adapted {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.base.forward(x)? + x.matmul(&self.lora_down)?.matmul(&self.lora_up)
    }
}

#[test]
fn only_the_adapters_are_trained_saved_and_loaded() -> Result<()> {
    let layer =
        Adapted { base: nn::Linear::new(2, 2)?, lora_down: ones([2, 1]), lora_up: ones([1, 2]) };
    let start =
        Frozen::except(nn::Sequential::new().then(layer.clone()).then(layer), ["*.lora_*"])?;
    let (mut net, x) = (start.clone(), ones([1, 2]));
    let gradients = grad(&net, |net| net.forward(&x)?.sum_all())?;
    optim::Sgd::new(0.1).step(&mut net, &gradients)?;
    let (before, after) = (start.tensors()?, net.tensors()?);
    let changed =
        Vec::from_iter(before.keys().filter(|&path| values(&before[path]) != values(&after[path])));
    assert_eq!(changed, ["0.lora_down", "0.lora_up", "1.lora_down", "1.lora_up"]);

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("adapters.safetensors");
    checkpoint::save(&path, &net.parameters()?)?;
    assert!(Reader::open(&path)?.tensors()?.keys().eq(changed));
    let loaded = Reader::open(&path)?.load_parameters(&start)?;
    assert_eq!(values(&loaded.forward(&x)?), values(&net.forward(&x)?));
    assert!(
        Frozen::except(x, ["*.lora_*"])
            .unwrap_err()
            .to_string()
            .contains("no tensor at `*.lora_*`")
    );
    Ok(())
}

#[test]
fn layers_come_from_given_weights_and_can_be_replaced() -> Result<()> {
    let linear =
        |factor: f32| nn::Linear::from_weights(tensor(&[factor], [1, 1]), Some(vector(&[1.0])));
    let mut net = nn::Sequential::new().then(linear(2.0)?).then(linear(3.0)?);
    net.replace(1, linear(10.0)?)?;
    net[0].downcast_mut::<nn::Linear>().unwrap().bias = None;
    assert_eq!(values(&net.forward(&vector(&[1.0]))?), [21.0]);
    assert!(net[0].downcast_ref::<nn::Relu>().is_none() && net.replace(2, nn::Relu).is_err());

    let conv = nn::Conv1d::from_weights(tensor(&[1.0, -1.0], [1, 1, 2]), None, Conv::new())?;
    assert_eq!(values(&conv.forward(&tensor(&[5.0, 2.0, 1.0], [1, 1, 3]))?), [3.0, 1.0]);
    let error = nn::Linear::from_weights(ones([3, 2]), Some(ones([2]))).unwrap_err().to_string();
    assert!(error.contains("the bias must have the shape [3]"), "{error}");
    Ok(())
}

#[test]
fn padded_sequences_give_what_each_gives_alone() -> Result<()> {
    let (options, lengths) = (nn::Recurrent::new().layers(2).bidirectional(), [5, 2, 1]);
    let (lstm, gru, x) = Generator::new(1).scope(|| {
        Result::<_>::Ok((
            nn::Lstm::new(4, 3, options)?,
            nn::Gru::new(4, 3, options)?,
            random::normal([3, 5, 4], DType::F32)?,
        ))
    })?;
    let x = x.with_slice(0, 1..2, x.slice(0, 1..2)?.with_slice(1, 2.., f64::NAN)?)?;
    let given = Tensor::from_vec(lengths.to_vec(), [3])?;
    let (outputs, (hidden, cell)) = lstm.run_padded(&x, &given, None)?;
    let (gru_outputs, gru_hidden) = gru.run_padded(&x, &given, None)?;
    let slopes = grad(&x, |x| lstm.run_padded(x, &given, None)?.1.1.sum_all())?;
    for (sample, length) in lengths.into_iter().enumerate() {
        let real = |all: &Tensor| all.slice(0, sample..=sample)?.slice(1, ..length);
        let (alone, (last_hidden, last_cell)) = lstm.run(&real(&x)?, None)?;
        let (gru_alone, gru_last) = gru.run(&real(&x)?, None)?;
        let slope = grad(&real(&x)?, |x| lstm.run(x, None)?.1.1.sum_all())?;
        for (found, expected) in [(&outputs, alone), (&gru_outputs, gru_alone), (&slopes, slope)] {
            assert_near(&real(found)?, &values(&expected), 1e-5);
            assert!(
                values(&found.at(0, sample)?.slice(0, length..)?).iter().all(|&value| value == 0.0)
            );
        }
        for (found, expected) in
            [(&hidden, last_hidden), (&cell, last_cell), (&gru_hidden, gru_last)]
        {
            assert_near(&found.at(1, sample)?, &values(&expected), 1e-5);
        }
    }
    assert!(lstm.run_padded(&x, &Tensor::from_vec(vec![5, 6, 1], [3])?, None).is_err());
    Ok(())
}
