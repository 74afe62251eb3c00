//! The operators that have kernels or ops of their own, on values that can be worked out by hand.

use super::files::{assert_refused, open, sizes};
use super::wire::*;
use super::*;

fn floats(name: &str, dims: &[i64], values: &[f32]) -> Message {
    let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
    stored(name, FLOAT, dims).bytes(9, bytes)
}

/// A model that may also use ONNX Runtime's domain.
fn opened(nodes: &[Message], tensors: &[Message]) -> Result<Model> {
    let microsoft = Message::default().bytes(1, "com.microsoft").int(2, 1);
    open(&Message(model(20, nodes, tensors)).bytes(8, microsoft.0).0)
}

fn compiled(runner: &Runner<'_>, x: &Tensor) -> Result<Tensor> {
    Ok(runner.run(&Tensors::from([("x".to_owned(), x.clone())]))?["y"].clone())
}

#[test]
fn stft_gives_the_spectrum_of_each_windowed_frame() -> Result<()> {
    let settings = [sizes("step", &[2]), floats("window", &[4], &[1.0, 1.0, 1.0, 2.0])];
    let stft = opened(&[node("STFT", &["x", "step", "window"], "y")], &settings)?;
    let spectra = stft.forward(&vector(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]).reshape([1, 6, 1])?)?;
    assert_eq!(spectra.shape(), [1, 2, 3, 2]);
    // The frames are 1 2 3 8 and 3 4 5 12.
    let expected = [14.0, 0.0, -2.0, 6.0, -6.0, 0.0, 24.0, 0.0, -2.0, 8.0, -8.0, 0.0];
    assert_near(&spectra, &expected, 1e-6);
    assert_refused(stft.forward(&ones([1, 3, 1])), &["a window of 4 doesn't fit in 3"]);
    Ok(())
}

#[test]
fn roi_align_of_a_ramp_is_its_value_at_each_bins_centre() -> Result<()> {
    let align = |source: i64| {
        let align = node("RoiAlign", &["x", "boxes", "sources"], "y").with_int("output_width", 2);
        let boxes = floats("boxes", &[1, 4], &[1.0, 0.5, 4.0, 3.5]);
        opened(&[align], &[boxes, sizes("sources", &[source])])
    };
    // The pixel whose centre is at (x + ½, y + ½) is x + 5y.
    let ramp = Tensor::arange(20)?.cast(DType::F32)?.reshape([1, 1, 4, 5])?;
    assert_near(&align(0)?.forward(&ramp)?, &[1.25 + 7.5, 2.75 + 7.5], 1e-5);
    assert_refused(align(1)?.forward(&ramp), &["index 1 is out of range"]);
    Ok(())
}

#[test]
fn nonzero_lists_coordinates_axis_by_axis() -> Result<()> {
    let nodes = [node("NonZero", &["x"], "at"), node("Cast", &["at"], "y").with_int("to", FLOAT)];
    let x = vector(&[0.0, 0.5, -0.0, f32::NAN, 0.0, -2.0]).reshape([2, 3])?;
    let coordinates = compiled(&Runner::new(&opened(&nodes, &[])?), &x)?;
    assert_eq!(coordinates.shape(), [2, 3]);
    assert_eq!(values(&coordinates), [0.0, 1.0, 1.0, 1.0, 0.0, 2.0]);
    Ok(())
}

#[test]
fn an_op_on_the_host_has_its_gradient() -> Result<()> {
    let asin = opened(&[node("Asin", &["x"], "y")], &[])?;
    let slopes = grad(&vector(&[0.0, 0.6]), |x| asin.forward(x)?.sum_all())?;
    assert_near(&slopes, &[1.0, 1.25], 1e-6);

    let det = opened(&[node("Det", &["x"], "y")], &[])?;
    let matrix = vector(&[1.0, 2.0, 3.0, 4.0]).reshape([2, 2])?;
    assert_near(&det.forward(&matrix)?, &[-2.0], 1e-6);
    assert_near(&grad(&matrix, |x| det.forward(x))?, &[4.0, -3.0, -2.0, 1.0], 1e-6);
    assert!(det.forward(&(matrix / 0)?)?.item::<f32>()?.is_nan());
    Ok(())
}

#[test]
fn a_compiled_model_draws_anew_at_each_run_from_the_current_generator() -> Result<()> {
    // Nothing in this draw depends on the input, but it must not become a constant.
    let nodes = [node("RandomNormalLike", &["like"], "noise"), node("Add", &["x", "noise"], "y")];
    let like = floats("like", &[], &[0.0]);
    let model = opened(&nodes, &[like])?;
    let (runner, zero) = (Runner::new(&model), vector(&[0.0]));
    let draw = || Result::<_>::Ok(values(&compiled(&runner, &zero)?));
    let found = Generator::new(3).scope(|| Result::<_>::Ok([draw()?, draw()?]))?;
    let draw = || Result::<_>::Ok(values(&random::normal([], DType::F32)?));
    assert_eq!(found, Generator::new(3).scope(|| Result::<_>::Ok([draw()?, draw()?]))?);
    Ok(())
}

#[test]
fn group_query_attention_skips_the_padding_in_each_samples_cache() -> Result<()> {
    let inputs = ["x", "key", "value", "past_key", "past_value", "last_keys", "total"];
    let attention = node("GroupQueryAttention", &inputs, "y").bytes(7, "com.microsoft");
    let attention = attention.with_int("num_heads", 2).with_int("kv_num_heads", 1);
    let tensors = [
        floats("key", &[2, 1, 1], &[0.0; 2]),
        floats("value", &[2, 1, 1], &[9.0, 5.0]),
        floats("past_key", &[2, 1, 2, 1], &[0.0; 4]),
        floats("past_value", &[2, 1, 2, 1], &[1.0, 2.0, 3.0, 100.0]),
        sizes("last_keys", &[2, 1]),
        sizes("total", &[3]),
    ];
    let model = opened(&[attention], &tensors)?;
    // With equal keys, each head gives the mean of its values: of 1, 2 and 9, and of 3 and 5.
    assert_near(&compiled(&Runner::new(&model), &ones([2, 1, 2]))?, &[4.0; 4], 1e-6);
    Ok(())
}

#[test]
fn draws_of_classes_follow_their_odds() -> Result<()> {
    let cast = || node("Cast", &["drawn"], "y").with_int("to", FLOAT);
    let multinomial = node("Multinomial", &["x"], "drawn").with_int("sample_size", 4000);
    let (multinomial, bernoulli) =
        (opened(&[multinomial, cast()], &[])?, opened(&[node("Bernoulli", &["x"], "y")], &[])?);
    Generator::new(4).scope(|| {
        let classes = multinomial.forward(&vector(&[0.0, 1.0, 3.0, 0.0]).log()?.unsqueeze(0)?)?;
        let shares = classes.cast(DType::I64)?.one_hot(4, DType::F32)?.mean(1)?;
        assert_near(&shares, &[0.0, 0.25, 0.75, 0.0], 0.03);
        let chances = vector(&[0.0, 0.2, 1.0]).broadcast_to([4000, 3])?;
        assert_near(&bernoulli.forward(&chances)?.mean(0)?, &[0.0, 0.2, 1.0], 0.03);
        Ok(())
    })
}

#[test]
fn skip_group_norm_adds_its_terms_to_images_that_are_channels_last() -> Result<()> {
    let norm = node("SkipGroupNorm", &["x", "weight", "shift", "skip", "bias"], "y");
    let tensors = [
        floats("weight", &[2], &[1.0, 10.0]),
        floats("shift", &[2], &[0.0, 100.0]),
        floats("skip", &[1, 2], &[1.0, 0.0]),
        floats("bias", &[2], &[0.0, 2.0]),
    ];
    let model = opened(&[norm.bytes(7, "com.microsoft").with_int("groups", 1)], &tensors)?;
    // The sums are 7, -7, 1 and -1, whose deviation is 5.
    let y = model.forward(&vector(&[6.0, -9.0, 0.0, -3.0]).reshape([1, 1, 2, 2])?)?;
    assert_near(&y, &[1.4, 86.0, 0.2, 98.0], 1e-4);
    Ok(())
}
