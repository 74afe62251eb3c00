//! Products and convolutions that are fused with the ops around them. They are translated into
//! separate ops, which compilation fuses again.

use overdub_core::{Result, Tensor, ensure};

use super::plus;
use crate::operators::elementwise::hard_sigmoid;
use crate::operators::{Kernel, Operator, Setup, one, op, standard};

pub(super) const OPERATORS: &[Operator] = &[
    op("FusedMatMul", 1, 2..=2, fused_matmul),
    op("TransposeMatMul", 1, 2..=2, fused_matmul),
    op("FusedGemm", 1, 2..=3, |node| {
        let names = ["activation_alpha", "activation_beta", "activation_gamma"];
        let settings = Vec::from_iter(names.into_iter().filter_map(|name| node.float(name)));
        let (gemm, activate) = (standard("Gemm", node), activation(node, &settings));
        one(move |x| activate(&gemm(x)?[0]))
    }),
    op("GemmFastGelu", 1, 2..=3, |_| one(|x| plus(&x[0].matmul(&x[1])?, x.get(2))?.gelu_tanh())),
    op("FusedConv", 1, 2..=4, |node| {
        let settings = node.floats("activation_params").unwrap_or_default();
        let settings = Vec::from_iter(settings.into_iter().map(f64::from));
        let (conv, activate) = (standard("Conv", node), activation(node, &settings));
        one(move |x| activate(&plus(&conv(x)?[0], x.get(3))?))
    }),
];

type Activation = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;

/// The function that the attribute `activation` names, with these settings.
fn activation(node: &mut Setup<'_>, settings: &[f64]) -> Activation {
    match (node.text("activation").as_deref(), settings) {
        (Some("Relu"), []) => Box::new(Tensor::relu),
        (Some("Sigmoid"), []) => Box::new(Tensor::sigmoid),
        (Some("Tanh"), []) => Box::new(Tensor::tanh),
        (Some("Softplus"), []) => Box::new(Tensor::softplus),
        (Some("Softsign"), []) => Box::new(Tensor::softsign),
        (Some("HardSwish"), []) => Box::new(Tensor::hard_swish),
        (Some("LeakyRelu"), &[slope]) => Box::new(move |x| x.leaky_relu(slope)),
        (Some("Elu"), &[alpha]) => Box::new(move |x| x.elu(alpha)),
        (Some("ThresholdedRelu"), &[threshold]) => Box::new(move |x| x.threshold_relu(threshold)),
        (Some("Selu"), &[alpha, gamma]) => Box::new(move |x| x.elu(alpha)? * gamma),
        (Some("Clip"), &[low, high]) => Box::new(move |x| x.hard_tanh(low, high)),
        (Some("HardSigmoid"), &[alpha, beta]) => Box::new(move |x| hard_sigmoid(x, alpha, beta)),
        (name, _) => {
            if let Some(name) = name {
                node.refuse(format_args!("the activation \"{name}\" of the settings {settings:?}"));
            }
            Box::new(|x| Ok(x.clone()))
        }
    }
}

fn fused_matmul(node: &mut Setup<'_>) -> Kernel {
    let alpha = node.float_or("alpha", 1.0);
    let transposes = ["transA", "transB"].map(|name| node.flag(name, false));
    let has_rows_first = ["transBatchA", "transBatchB"].map(|name| node.flag(name, false));
    one(move |x| {
        let factor = |input: usize| {
            let (mut factor, rank) = (x[input].clone(), x[input].rank());
            if has_rows_first[input] {
                ensure!(rank >= 3, Invalid, "input {input} has no batch axes to transpose");
                factor = factor.permute(Vec::from_iter((1..rank - 1).chain([0, rank - 1])))?;
            }
            if transposes[input] && rank > 1 { factor.transpose(-1, -2) } else { Ok(factor) }
        };
        let product = factor(0)?.matmul(&factor(1)?)?;
        if alpha == 1.0 { Ok(product) } else { product * alpha }
    })
}
