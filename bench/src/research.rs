//! Our side of each row of the table `research`. `research.py` has the rows, their inputs and PyTorch's side.

use overdub::audio::{self, Mel, MelScale, Stft, Window};
use overdub::linalg::{self, Triangle};
use overdub::onnx::Tensors;
use overdub::ops;
use overdub::prelude::*;
use overdub::vision::networks::SmallCnn;

use crate::Failure;
use crate::work::{Step, timed};

/// Prepares the job that has this name in `research.py`.
pub(crate) fn prepare(job: &str, inputs: Tensors) -> Result<Step, Failure> {
    Ok(match job {
        "mel_spectrogram" => mel_spectrogram(inputs)?,
        "per_sample_gradients" => per_sample_gradients(inputs)?,
        "top_k_of_one_row" | "top_k_of_a_batch" => top_k(inputs)?,
        "gaussian_process" => gaussian_process(inputs)?,
        _ => return Err(format!("there is no job called {job}").into()),
    })
}

/// A step that times `work`, whose results have the names of PyTorch's.
fn step(work: impl Fn() -> Result<Tensors> + 'static) -> Result<Step> {
    Ok(Box::new(move || timed(&work)))
}

fn mel_spectrogram(inputs: Tensors) -> Result<Step> {
    let (window, stft) = (Window::Hann.periodic(400, DType::F32)?, Stft::new(400).hop(160));
    let mel = Mel::new(16_000, 80).scale(MelScale::Slaney).normalized(true);
    step(move || {
        let power = audio::mel_spectrogram(&inputs["sound"], &window, &stft, &mel)?;
        Ok(Tensors::from([("power".to_owned(), power)]))
    })
}

fn per_sample_gradients(inputs: Tensors) -> Result<Step> {
    let network = SmallCnn::new([1, 28, 28], 10)?.adapt(|leaf| Ok(inputs[leaf.path()].clone()))?;
    let batch = (inputs["x"].unsqueeze(1)?, inputs["labels"].unsqueeze(1)?);
    step(move || {
        overdub::vmap(&batch, |(x, label)| {
            grad(&network, |network| ops::cross_entropy(&network.forward(x)?, label))?.parameters()
        })
    })
}

fn top_k(inputs: Tensors) -> Result<Step> {
    step(move || Ok(Tensors::from([("values".into(), inputs["logits"].top_k(-1, 50)?.0)])))
}

fn gaussian_process(inputs: Tensors) -> Result<Step> {
    let (x, y) = (inputs["x"].clone(), inputs["y"].clone());
    let loss = move |logarithms: &Tensor| {
        let settings = logarithms.exp()?;
        let (variance, noise) = (settings.at(0, -2)?, settings.at(0, -1)?);
        let x = (&x / settings.slice(0, ..-2))?;
        let halves = (x.square()?.sum(1)? * -0.5)?;
        let products = x.matmul(&x.transpose(0, 1)?)?;
        let kernel = (((products + &halves)? + halves.unsqueeze(1))?.exp()? * variance)?;
        let noise = linalg::diag_embed(&noise.broadcast_to(halves.dims())?)?;
        let factor = linalg::cholesky(&(kernel + noise)?)?;
        let whitened = linalg::solve_triangular(&factor, &y, Triangle::Lower)?;
        (whitened.square()?.sum_all()? * 0.5)? + linalg::diagonal(&factor)?.log()?.sum_all()
    };
    step(move || {
        let (loss, gradient) = value_and_grad(&inputs["logarithms"], &loss)?;
        Ok(Tensors::from([("loss".into(), loss), ("gradient".into(), gradient)]))
    })
}
