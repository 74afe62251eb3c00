//! Sums and broadcasts of all the tensors in a value.

use std::collections::BTreeMap;
use std::fmt::Write;

use overdub_core::op::{self, Op, Outputs, Spec};
use overdub_core::{Adapt, DType, Result, Tensor, ensure, ops};

use super::transport::Route;
use super::world::{Connection, World, kind};

impl World {
    /// Sums each tensor in `value` over all ranks (an all-reduce). Every rank gets the same bits.
    ///
    /// Floats of 16 bits are added as `f32`. Integers and booleans come back as `i64`. It has no
    /// derivative, so a tensor that is being differentiated is an error. A gradient that is
    /// [unused](Tensor::is_unused_gradient) on all ranks stays so. In a compiled function, it is an error if
    /// one is unused on some ranks only.
    #[track_caller]
    pub fn sum<T: Adapt>(&self, value: &T) -> Result<T> {
        let tensors = value.tensors()?;
        let purpose = format!("a sum\n{}", listing(&tensors));
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (path, tensor) in &tensors {
            groups.entry(group(tensor)).or_default().push((path.as_str(), tensor));
        }
        let mut sums = BTreeMap::new();
        for group in groups.into_values() {
            let (paths, parts): (Vec<_>, Vec<_>) = group.into_iter().unzip();
            sums.extend(paths.iter().copied().zip(self.sum_group(&purpose, &paths, &parts)?));
        }
        value.adapt(|leaf| Ok(sums[leaf.path()].clone()))
    }

    /// Sums the tensors of one [`group`]. The same message counts the ranks that used each tensor.
    #[track_caller]
    fn sum_group(&self, purpose: &str, paths: &[&str], tensors: &[&Tensor]) -> Result<Vec<Tensor>> {
        let uses = Vec::from_iter(tensors.iter().map(|x| i32::from(!x.is_unused_gradient())));
        let has_unused = uses.contains(&0);
        let uses = Tensor::from_vec(uses, [tensors.len()])?.cast(wide(tensors[0].dtype()))?;
        let uses = uses.to(tensors[0].device())?;
        let parts = [tensors, &[&uses]].concat();
        let mut sums = unpack(&self.sum_vector(purpose, &pack(&parts)?)?, &parts)?;
        // Only a rank that has an unused gradient needs to wait for the counts.
        let Some(uses) = sums.pop().filter(|_| has_unused) else { return Ok(sums) };
        let are_unused: Vec<_> = if uses.storage().is_placeholder() {
            let here = Vec::from_iter(tensors.iter().map(|x| x.is_unused_gradient()));
            let unused = paths.iter().enumerate().filter(|&(place, _)| here[place]);
            let unused = unused.map(|(place, &path)| (place, path.to_owned())).collect();
            op::apply(&RequireUnused(unused), &[&uses])?;
            here
        } else {
            uses.eq(0)?.to_vec()?
        };
        for ((sum, &tensor), is_unused) in sums.iter_mut().zip(tensors).zip(are_unused) {
            if is_unused {
                *sum = tensor.clone();
            }
        }
        Ok(sums)
    }

    /// Returns rank 0's tensors, in the structure and on the devices of this rank's `value`. No
    /// gradient flows through them.
    pub fn broadcast<T: Adapt>(&self, value: &T) -> Result<T> {
        let mut tensors = value.tensors()?;
        if self.size() > 1 {
            self.meet(&format!("a broadcast\n{}", listing(&tensors)), |connection| {
                tensors.values_mut().try_for_each(|tensor| {
                    let bytes = connection.transport.broadcast(&tensor.to_bytes()?)?;
                    let first = Tensor::from_bytes(&bytes, tensor.dtype(), tensor.shape())?;
                    *tensor = first.to(tensor.device())?;
                    Ok(())
                })
            })?;
        }
        value.adapt(|leaf| tensors[leaf.path()].stop_gradient())
    }

    /// Sums a vector across the ranks. Its element type must be one that [`pack`] produces.
    #[track_caller]
    pub(super) fn sum_vector(&self, purpose: &str, flat: &Tensor) -> Result<Tensor> {
        let purpose = format!("{purpose}\n{}", describe(flat));
        op::apply(&AllReduce { world: self.clone(), purpose }, &[flat])?.one()
    }
}

/// A sum as an op, so that derivatives refuse it and graphs neither drop nor reorder it.
#[derive(Clone, Debug)]
struct AllReduce {
    world: World,
    purpose: String,
}

impl Op for AllReduce {
    fn name(&self) -> &str {
        "all_reduce"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [flat] = op::exactly(inputs)?;
        Ok(Spec::like(flat).into())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let [flat] = op::exactly(inputs)?;
        let total = match self.world.size() {
            1 => flat.clone(),
            _ => self.world.meet(&self.purpose, |connection| connection.sum(flat))?,
        };
        Ok(Some(total.into()))
    }

    fn is_effect(&self) -> bool {
        true
    }
}

/// An effect that fails if any rank used one of these gradients. Each entry is an index into the
/// input's use counts, and that gradient's path.
#[derive(Clone, Debug)]
struct RequireUnused(Vec<(usize, String)>);

impl Op for RequireUnused {
    fn name(&self) -> &str {
        "require_unused"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [_] = op::exactly(inputs)?;
        Ok(Outputs::default())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let are_unused = inputs[0].eq(0)?.to_vec::<bool>()?;
        for (place, path) in &self.0 {
            check_unused_by_all(path, are_unused.get(*place) == Some(&true))?;
        }
        Ok(Some(Outputs::default()))
    }

    fn is_effect(&self) -> bool {
        true
    }
}

/// Fails unless `holds`, which says that no rank used the parameter at `path`. A graph has no
/// update for a parameter that its own rank didn't use, so no other rank may use it either.
pub(super) fn check_unused_by_all(path: &str, holds: bool) -> Result<()> {
    ensure!(
        holds,
        Captured,
        "`{path}` has a gradient on other ranks but none on this one; \
         in a compiled step, all ranks must use the same parameters"
    );
    Ok(())
}

impl Connection {
    pub(super) fn sum(&mut self, flat: &Tensor) -> Result<Tensor> {
        match self.route(flat.device())? {
            Route::Direct(_, link) => link(flat),
            Route::Host(_) => self.transport.sum(flat)?.to(flat.device()),
        }
    }
}

/// The type that a tensor's elements are added in.
fn wide(dtype: DType) -> DType {
    match dtype {
        DType::F64 => DType::F64,
        float if float.is_float() => DType::F32,
        _ => DType::I64,
    }
}

/// Returns a key that is equal for tensors that can be [packed](pack) together.
pub(super) fn group(tensor: &Tensor) -> String {
    format!("{} {}", wide(tensor.dtype()), tensor.device().name())
}

/// Flattens and concatenates the tensors of one [`group`] into a single vector.
pub(super) fn pack(parts: &[&Tensor]) -> Result<Tensor> {
    let flat = |part: &&Tensor| part.cast(wide(part.dtype()))?.reshape([part.len()]);
    ops::concat(parts.iter().map(flat).collect::<Result<Vec<_>>>()?, 0)
}

/// Splits a vector from [`pack`] into tensors with the shapes and types of `like`, except that
/// integers stay `i64`.
pub(super) fn unpack(flat: &Tensor, like: &[&Tensor]) -> Result<Vec<Tensor>> {
    let parts = flat.split(0, like.iter().map(|part| part.len()).collect::<Vec<_>>())?;
    let restore = |(part, like): (Tensor, &&Tensor)| {
        let dtype = if like.dtype().is_float() { like.dtype() } else { part.dtype() };
        part.reshape(like.shape())?.cast(dtype)
    };
    parts.into_iter().zip(like).map(restore).collect()
}

/// Returns a line for each tensor, with everything that the ranks must agree on.
pub(super) fn listing(tensors: &BTreeMap<String, Tensor>) -> String {
    tensors.iter().fold(String::new(), |mut lines, (path, tensor)| {
        _ = writeln!(lines, "{path} {}", describe(tensor));
        lines
    })
}

fn describe(tensor: &Tensor) -> String {
    format!("{}{:?} on {}", tensor.dtype(), tensor.shape(), kind(tensor.device()))
}
