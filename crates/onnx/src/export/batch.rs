//! Freeing the batch size, by writing a function at several and seeing which constants follow it.

use overdub_core::{Adapt, DType, Error, ErrorKind, Result, Tensor};

use super::draft::{Draft, Setting};
use crate::{proto, tensor};

/// Two fix a line, and the third checks it. Few models have these sizes along any other axis.
const SIZES: [usize; 3] = [53, 59, 67];

/// `[slope, intercept]`, if the values at the three sizes lie on a line with a whole slope.
fn line(values: [f64; 3]) -> Option<[f64; 2]> {
    let [first, second, third] = SIZES.map(|size| size as f64);
    let slope = (values[1] - values[0]) / (second - first);
    let intercept = values[0] - slope * first;
    (slope.fract() == 0.0 && slope * third + intercept == values[2]).then_some([slope, intercept])
}

fn refusal(reason: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        format!("its batch size can't be left free, because {reason}; use `fixed_batch`"),
    )
}

pub(super) fn with_free_batch<T: Adapt>(
    example: &T,
    draft: impl Fn(&T) -> Result<Draft>,
) -> Result<Draft> {
    let mut given = None;
    let at = |size: usize| {
        let resized = example.adapt(|leaf| match (leaf.tensor(), leaf.tensor().shape()) {
            (x, &[first, ref rest @ ..]) if *given.get_or_insert(first) == first => {
                Tensor::zeros([&[size], rest].concat(), x.dtype())?.to(x.device())
            }
            (x, _) => Ok(x.clone()),
        });
        draft(&resized?).map_err(|error| refusal(format_args!("a batch of {size} fails ({error})")))
    };
    let [first, second, third] = SIZES.map(at);
    let (mut draft, others) = (first?, [second?, third?]);
    let is_alike = |other: &Draft| {
        other.graph.nodes == draft.graph.nodes && other.constants.len() == draft.constants.len()
    };
    if !others.iter().all(is_alike) {
        return Err(refusal("other sizes run other ops"));
    }
    free_ports(&mut draft.graph.inputs, &others[0].graph.inputs);
    free_ports(&mut draft.graph.outputs, &others[0].graph.outputs);

    let (body, constants) =
        (std::mem::take(&mut draft.graph.nodes), std::mem::take(&mut draft.constants));
    let mut writer = Writer { draft, batch: None };
    for (index, (name, own)) in constants.into_iter().enumerate() {
        let all = [&own, &others[0].constants[index].1, &others[1].constants[index].1];
        if is_same(all[0], all[1])? && is_same(all[0], all[2])? {
            writer.draft.constants.push((name, own));
        } else {
            let is_reshape = |node: &proto::Node| {
                node.op_type == "Reshape" && node.inputs[1] == name && node.attributes.is_empty()
            };
            writer.follow(&name, all, body.iter().any(is_reshape))?;
        }
    }
    writer.draft.graph.nodes.extend(body);
    Ok(writer.draft)
}

fn is_same(a: &Tensor, b: &Tensor) -> Result<bool> {
    Ok(a.identity() == b.identity() || (a.shape() == b.shape() && a.to_bytes()? == b.to_bytes()?))
}

fn dims(port: &mut proto::ValueInfo) -> impl Iterator<Item = &mut proto::Dimension> {
    port.kind
        .iter_mut()
        .flat_map(|kind| &mut kind.tensor)
        .flat_map(|kind| &mut kind.shape)
        .flat_map(|shape| &mut shape.dims)
}

fn free_ports(ports: &mut [proto::ValueInfo], others: &[proto::ValueInfo]) {
    for (port, mut other) in ports.iter_mut().zip(others.iter().cloned()) {
        for (own, other) in dims(port).zip(dims(&mut other)).filter(|(own, other)| own != other) {
            let is_batch =
                [own.size, other.size] == [SIZES[0], SIZES[1]].map(|size| Some(size as i64));
            *own = proto::Dimension { size: None, name: is_batch.then(|| "batch".into()) };
        }
    }
}

/// Writes the nodes that work out constants from the batch size.
struct Writer {
    draft: Draft,
    batch: Option<String>,
}

impl Writer {
    /// The batch size, as a scalar.
    fn batch(&mut self) -> Result<String> {
        if let Some(batch) = &self.batch {
            return Ok(batch.clone());
        }
        let mut inputs = self.draft.graph.inputs.iter_mut();
        let input = inputs.find_map(|port| {
            Some(port.name.clone()).filter(|_| dims(port).any(|dim| dim.name.is_some()))
        });
        let input = input.ok_or_else(|| refusal("it differs from one capture to the next"))?;
        let (shape, first) =
            (self.draft.add("Shape", &[&input], vec![]), self.draft.scalar(0, DType::I64)?);
        Ok(self.batch.insert(self.draft.add("Gather", &[&shape, &first], vec![])).clone())
    }

    /// `slope × batch + intercept` for each element, in `i64`.
    fn evaluate(&mut self, lines: &[[f64; 2]], shape: &[usize]) -> Result<String> {
        let [slopes, intercepts] = [0, 1].map(|part| {
            Tensor::from_vec(lines.iter().map(|line| line[part] as i64).collect(), shape)
        });
        let (batch, draft) = (self.batch()?, &mut self.draft);
        let (slopes, intercepts) =
            (draft.constant("slopes", slopes?), draft.constant("intercepts", intercepts?));
        let product = draft.add("Mul", &[&batch, &slopes], vec![]);
        Ok(draft.add("Add", &[&product, &intercepts], vec![]))
    }

    /// Defines `name`, which has these values at the three sizes.
    fn follow(&mut self, name: &str, all: [&Tensor; 3], is_reshape: bool) -> Result<()> {
        let [first, second, third] = all.map(tensor::read::<f64>);
        let (values, shape) = ([first?, second?, third?], all[0].shape());
        let is_range = |(x, values): (&&Tensor, &Vec<f64>)| {
            x.rank() == 1 && values.iter().zip(0..).all(|(&x, i)| x == f64::from(i))
        };
        let unfit =
            || refusal(format_args!("a constant of {shape:?} doesn't grow in step with it"));
        let whole = if all.iter().zip(&values).all(is_range) {
            let end =
                self.evaluate(&[line(all.map(|x| x.len() as f64)).ok_or_else(unfit)?], &[])?;
            let [start, step] = [0, 1].map(|value| self.draft.scalar(value, DType::I64));
            self.draft.add("Range", &[&start?, &end, &step?], vec![])
        } else {
            let fit = |i: usize| {
                line(values.each_ref().map(|own| own[i])).filter(|line| line[1].fract() == 0.0)
            };
            let is_alike = all.iter().all(|x| x.shape() == shape);
            let lines: Vec<_> = is_alike
                .then(|| (0..values[0].len()).map(fit).collect())
                .flatten()
                .ok_or_else(unfit)?;
            // Runtimes optimise a reshape better if it has a constant shape, with -1 for the free size.
            if is_reshape && lines.iter().filter(|line| line[0] != 0.0).count() == 1 {
                let sizes =
                    lines.iter().map(|&[slope, size]| if slope == 0.0 { size as i64 } else { -1 });
                self.draft.constants.push((name.to_owned(), tensor::ints(sizes.collect())?));
                return Ok(());
            }
            self.evaluate(&lines, shape)?
        };
        self.draft.add(
            "Cast",
            &[&whole],
            vec![("to", Setting::Int(tensor::code(all[0].dtype()).into()))],
        );
        self.draft.rename_last(name);
        Ok(())
    }
}
