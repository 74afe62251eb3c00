//! The losses of classification, from scores of `[batch, classes, …]` and targets of `[batch, …]`.

use overdub_core::{DType, Result, Tensor, ensure};

use super::{Call, Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("NegativeLogLikelihoodLoss", 12, 2..=3, |node| {
        let loss = Loss::of(node);
        one(move |x| loss.run(x, &x[0].promoted()?))
    }),
    op("SoftmaxCrossEntropyLoss", 12, 2..=3, |node| {
        let loss = Loss::of(node);
        Box::new(move |x| {
            let log_probabilities = x[0].promoted()?.log_softmax(1)?;
            Ok(vec![loss.run(x, &log_probabilities)?, log_probabilities.cast(x[0].dtype())?])
        })
    })
    .outputs(2),
];

#[derive(Clone, Copy)]
enum Reduction {
    /// The sum of the losses, divided by the sum of the targets' weights.
    Mean,
    Sum,
    None,
}

struct Loss {
    reduction: Reduction,
    /// The target value that is left out of the loss.
    ignored: Option<i64>,
}

impl Loss {
    fn of(node: &mut Setup<'_>) -> Self {
        let reductions =
            [("mean", Reduction::Mean), ("sum", Reduction::Sum), ("none", Reduction::None)];
        Self { reduction: node.choice("reduction", &reductions), ignored: node.int("ignore_index") }
    }

    fn run(&self, x: &Call<'_>, log_probabilities: &Tensor) -> Result<Tensor> {
        ensure!(!x[1].dtype().is_float(), DType, "the targets must be integers");
        let targets = x[1].cast(DType::I64)?;
        let counts = match self.ignored {
            Some(ignored) => targets.ne(ignored)?,
            None => targets.eq(&targets)?,
        };
        let classes = counts.select(&targets, 0)?;
        let weights = match x.get(2) {
            Some(weights) => {
                let fits = weights.shape() == [x[0].size(1)?];
                ensure!(fits, Invalid, "it needs one weight for each class");
                counts.select(&weights.promoted()?.index_select(0, &classes)?, 0)?
            }
            None => counts.cast(log_probabilities.dtype())?,
        };
        let picked = log_probabilities.gather(1, &classes.unsqueeze(1)?)?.squeeze(1)?;
        let losses = (counts.select(&(-picked)?, 0)? * &weights)?;
        let loss = match self.reduction {
            Reduction::Mean => (losses.sum_all()? / weights.sum_all())?,
            Reduction::Sum => losses.sum_all()?,
            Reduction::None => losses,
        };
        loss.cast(x[0].dtype())
    }
}
