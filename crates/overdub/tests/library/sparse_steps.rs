//! Steps that touch only the rows of an embedding that were looked up.

use overdub::nn::Embedding;
use overdub::optim::rules::Rule;
use overdub::optim::{AdaGrad, Adam, Optimizer, Sgd, SparseAdam};
use overdub::{ErrorKind, compile_mut, ops};

use crate::*;

/// An embedding with this table, whose row 0 is padding.
pub(crate) fn padded(table: &Tensor) -> Result<Embedding> {
    let mut embedding = Embedding::from_weights(table.clone())?.padding(0)?;
    embedding.weight = table.clone();
    Ok(embedding)
}

fn loss(embedding: &Embedding, batch: &Tensor) -> Result<Tensor> {
    (embedding.forward(batch)? - 1)?.square()?.sum_all()
}

pub(crate) fn look_up<R: Rule>(
    (embedding, optimizer): &mut (Embedding, Optimizer<R>),
    batch: &Tensor,
) -> Result<()> {
    let gradient = grad(embedding, |embedding| loss(embedding, batch))?;
    optimizer.step(embedding, &gradient)
}

/// A table that is large enough for its gradient to be held as rows.
fn table() -> Result<Tensor> {
    Tensor::from_vec((0..4096 * 16).map(|at| f64::from(at).sin()).collect(), [4096, 16])
}

fn batches() -> Result<Vec<Tensor>> {
    pytorch_trace("sparse.batches")?.unstack(0)
}

/// The same values, in plain storage.
fn copied(x: &Tensor) -> Result<Tensor> {
    Tensor::from_bytes(&x.to_bytes()?, x.dtype(), x.shape())
}

fn matches_pytorch<R: Rule + Adapt>(name: &str, optimizer: Optimizer<R>) -> Result<()> {
    let (compiled, start) = (compile_mut(look_up), table()?);
    for is_compiled in [false, true] {
        let (mut state, mut places) = ((padded(&start)?, optimizer.deep_clone()?), Vec::new());
        for batch in batches()? {
            if is_compiled {
                compiled.call(&mut state, &batch)
            } else {
                look_up(&mut state, &batch)
            }?;
            places.push(addresses(&state, start.len())?);
        }
        assert!(places.iter().all(|place| *place == places[0]), "{name} wasn't in place");
        let used = state.0.weight.slice_by(0, .., 700)?;
        assert!(gap(&used, &pytorch_trace(&format!("sparse.{name}"))?)? < 1e-12, "{name}");
        // The padding is the sixth of those.
        let changed = state.0.weight.ne(&start)?.max(1)?;
        assert_eq!(changed.cast(DType::I64)?.sum_all()?.item::<i64>()?, 5);
    }
    assert_eq!(gap(&start, &table()?)?, 0.0);
    Ok(())
}

#[test]
fn sparse_adam_sgd_and_adagrad_match_pytorchs_sparse_steps() -> Result<()> {
    matches_pytorch("sparse_adam", SparseAdam::new(0.1).epsilon(0.01))?;
    matches_pytorch("sgd", Sgd::new(0.1))?;
    matches_pytorch("adagrad", AdaGrad::new(0.1))
}

#[test]
fn the_gradient_reads_as_the_dense_one_wherever_it_goes() -> Result<()> {
    let gradient_for = |rows: Vec<i64>| {
        let rows = Tensor::from_vec(rows, [2, 2])?;
        grad(&table()?, |table| table.index_select(0, &rows)?.sum_all())
    };
    let by_hand = |counts: &[(usize, f64)]| {
        let mut elements = vec![0.0; 4096 * 16];
        counts.iter().for_each(|&(row, count)| elements[row * 16..][..16].fill(count));
        Tensor::from_vec(elements, [4096, 16])
    };
    let uses: [fn(&Tensor, &Tensor) -> Result<Tensor>; 11] = [
        |a, _| Ok(a.clone()),
        |a, b| a - b,
        |a, b| (1.0 / (-a)?)? + (b + 2)?.exp(),
        |a, b| a.lt(b)?.select(&a.clamp(0.5, 1.5)?, 7),
        |a, _| a.cast(DType::BF16)? * 3,
        |a, _| a + table(),
        |a, b| a * b.at(0, 9)?.at(0, 0),
        |a, _| a * ones([1, 1, 1]).cast(DType::F64),
        |a, b| a.transpose(0, 1)?.matmul(b),
        |a, b| a.slice(0, ..2048)? + b.slice(0, 2048..),
        |a, b| ops::concat([a.sum(0)?, b.to(&toy_backend::device())?.max(1)?.to(a.device())?], 0),
    ];
    for (place, apply) in uses.into_iter().enumerate() {
        let found = apply(&gradient_for(vec![9, 0, 9, 4095])?, &gradient_for(vec![3, 9, 3, 3])?)?;
        let expected =
            apply(&by_hand(&[(0, 1.0), (9, 2.0), (4095, 1.0)])?, &by_hand(&[(3, 3.0), (9, 1.0)])?)?;
        assert!(
            found.shape() == expected.shape() && found.to_bytes()? == expected.to_bytes()?,
            "{place}"
        );
    }
    let beyond = Tensor::from_vec(vec![4096i64], [1, 1])?.broadcast_to([1, 16])?;
    assert_eq!(ones([1, 16]).scatter(0, &beyond, 4096).unwrap_err().kind(), ErrorKind::Index);
    Ok(())
}

fn keeps_its_meaning<R: Rule + Clone>(optimizer: Optimizer<R>, offset: f64) -> Result<()> {
    let [sparse, dense] = [|x: &Tensor| Ok(x.clone()), copied].map(|stored| -> Result<_> {
        let (mut embedding, mut optimizer) = (padded(&table()?)?, optimizer.clone());
        for batch in batches()? {
            let gradient = grad(&embedding, |embedding| loss(embedding, &batch))?;
            let gradient = gradient.adapt(|leaf| stored(&(leaf.tensor() + offset)?))?;
            optimizer.step(&mut embedding, &gradient)?;
        }
        Ok(embedding.weight)
    });
    assert!(gap(&sparse?, &dense?)? < 1e-12);
    Ok(())
}

#[test]
fn every_optimiser_takes_the_step_that_a_dense_gradient_gives() -> Result<()> {
    keeps_its_meaning(Adam::new(0.1), 0.0)?;
    keeps_its_meaning(Sgd::new(0.1).momentum(0.9), 0.0)?;
    keeps_its_meaning(AdaGrad::new(0.1).weight_decay(0.5), 0.0)?;
    keeps_its_meaning(Sgd::new(0.1).clip_norm(1.0), 0.25)?;
    let busy = SparseAdam::new(0.1).epsilon(0.1).weight_decay(0.5).accumulate(2);
    keeps_its_meaning(busy.clip_value(3.0).clip_norm(4.0), 0.0)
}

#[test]
fn a_row_that_is_not_finite_is_an_error_and_changes_nothing() -> Result<()> {
    let (mut state, batch) = ((padded(&table()?)?, SparseAdam::new(0.1)), &batches()?[0]);
    look_up(&mut state, batch)?;
    let before = copied(&state.0.weight)?;
    let gradient = grad(&state.0, |embedding| loss(embedding, batch)? * f64::NAN)?;
    let error = state.1.step(&mut state.0, &gradient).unwrap_err().to_string();
    assert!(error.contains("`weight` isn't finite"), "{error}");
    assert_eq!(gap(&state.0.weight, &before)?, 0.0);
    Ok(())
}
