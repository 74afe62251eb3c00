//! Training in 16 bits, with master weights in `f32`.

use overdub_core::adapt::{Role, lend};
use overdub_core::context::with_paths;
use overdub_core::op::function;
use overdub_core::{Adapt, DType, Result, Tensor, ensure, vjp};

/// The steps without an overflow after which the scale doubles.
const GROWTH_INTERVAL: u64 = 2000;

/// Takes gradients through a 16-bit copy of a model, while the model itself stays `f32`.
///
/// For `f16`, the loss is scaled up so that small gradients survive. When they overflow instead, there
/// are none for that batch, and the scale halves. On a CPU this saves memory, but not time.
///
/// ```
/// use overdub::optim::{MixedPrecision, Sgd};
/// use overdub::prelude::*;
///
/// let (mut layer, mut mixed) = (overdub::nn::Linear::new(4, 2)?, MixedPrecision::new(DType::BF16));
/// let x = Tensor::ones([8, 4], DType::BF16)?;
/// let (loss, gradients) = mixed.value_and_grad(&layer, |layer| layer.forward(&x)?.square()?.mean(..))?;
/// if let Some(gradients) = gradients {
///     Sgd::new(0.1).step(&mut layer, &gradients)?;
/// }
/// assert_eq!([loss.dtype(), layer.weight.dtype()], [DType::F32; 2]);
/// # Ok::<(), overdub::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct MixedPrecision {
    dtype: DType,
    /// The scale is 2 to this power.
    pub(crate) exponent: i32,
    /// The steps since it last changed.
    pub(crate) calm: u64,
}

impl MixedPrecision {
    /// For `DType::F16` or `DType::BF16`.
    pub fn new(dtype: DType) -> Self {
        Self { dtype, exponent: if dtype == DType::F16 { 15 } else { 0 }, calm: 0 }
    }

    /// What the loss is multiplied by now.
    pub fn scale(&self) -> f64 {
        2f64.powi(self.exponent)
    }

    /// [`value_and_grad`](overdub_core::value_and_grad), but `loss` is lent a 16-bit model, and must give it 16-bit
    /// inputs. Running state is shared as it is. Gradients that aren't finite come back as `None`,
    /// until no smaller scale is left to try: then they are an error.
    #[track_caller]
    pub fn value_and_grad<M: Adapt>(
        &mut self,
        model: &M,
        loss: impl FnOnce(&M) -> Result<Tensor>,
    ) -> Result<(Tensor, Option<M>)> {
        let (dtype, scale) = (self.dtype, self.scale());
        let (value, pullback) = vjp(model, |model| {
            let narrow = lend(model, |leaf| match leaf.role() {
                Role::Parameter | Role::Frozen => leaf.tensor().cast(dtype),
                _ => Ok(leaf.tensor().clone()),
            })?;
            with_paths(&narrow, || loss(&narrow))?.promoted()
        })?;
        function("value_and_grad", &[&value], || {
            ensure!(dtype.is_half(), DType, "mixed precision needs f16 or bf16, not {dtype}");
            ensure!(
                value.len() == 1 && value.dtype().is_float(),
                Invalid,
                "the function must return one float"
            );
            Ok(())
        })?;
        // A device's checks are read back together, so that a GPU is waited for once.
        let mut checks = Vec::<Tensor>::new();
        let gradients = pullback.apply_once(&value.full_like(scale)?)?.adapt(|leaf| {
            let gradient = leaf.tensor();
            if leaf.role() != Role::Parameter || gradient.is_empty() {
                return Ok(gradient.clone());
            }
            let check = gradient.is_finite()?.min(..)?;
            match checks.iter_mut().find(|all| all.device() == check.device()) {
                Some(all) => *all = all.minimum(&check)?,
                None => checks.push(check),
            }
            gradient / scale
        })?;
        let is_finite =
            checks.iter().try_fold(true, |all, check| check.item::<bool>().map(|own| all & own))?;
        function("value_and_grad", &[&value], || self.adjust(is_finite))?;
        Ok((value, is_finite.then_some(gradients)))
    }

    fn adjust(&mut self, is_finite: bool) -> Result<()> {
        let (least, most) = if self.dtype == DType::F16 { (-8, 24) } else { (0, 0) };
        ensure!(
            is_finite || self.exponent > least,
            Invalid,
            "the gradients aren't finite at any scale"
        );
        self.calm += 1;
        if !is_finite || self.calm >= GROWTH_INTERVAL {
            (self.exponent, self.calm) =
                ((self.exponent + if is_finite { 1 } else { -1 }).min(most), 0);
        }
        Ok(())
    }
}
