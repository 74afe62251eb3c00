//! Sums, broadcasts, shards and cores.

use overdub::data::Loader;
use overdub::prelude::*;
use overdub::{ErrorKind, State};

use crate::on;

#[derive(Adapt)]
struct Mixed {
    single: Tensor,
    double: Frozen<Tensor>,
    half: Vec<Tensor>,
    flags: State,
    empty: Option<Tensor>,
}

fn mixed(rank: usize) -> Result<Mixed> {
    let counted = (Tensor::from_vec(vec![0f32, 1.0, 2.0, 3.0, 4.0, 5.0], [2, 3])? + rank as f64)?;
    Ok(Mixed {
        single: counted.permute([1, 0])?,
        double: Frozen::new(Tensor::full([], 1.0 + 1e-12 * rank as f64, DType::F64)?),
        // Added in 16 bits, 256 + 1 + 1 would be 256.
        half: vec![Tensor::full([2], if rank == 0 { 256 } else { 1 }, DType::BF16)?],
        flags: State::new(Tensor::from_vec(vec![true, rank == 1], [2])?),
        empty: Some(Tensor::zeros([0, 4], DType::F32)?),
    })
}

#[test]
#[ignore = "needs mpirun"]
fn any_struct_is_summed_and_broadcast() {
    on(3, |world| {
        let sum = world.sum(&mixed(world.rank())?)?;
        assert_eq!(sum.single.to_vec::<f32>()?, [3.0, 12.0, 6.0, 15.0, 9.0, 18.0]);
        assert!((sum.double.item::<f64>()? - (3.0 + 3e-12)).abs() < 1e-15);
        assert_eq!(sum.half[0].dtype(), DType::BF16);
        assert_eq!(sum.half[0].cast(DType::F32)?.to_vec::<f32>()?, [258.0; 2]);
        assert_eq!(sum.flags.get()?.to_vec::<i64>()?, [3, 1]);
        assert_eq!(sum.empty.unwrap().shape(), [0, 4]);

        let first = world.broadcast(&mixed(world.rank())?)?;
        assert_eq!(crate::bytes(&first)?, crate::bytes(&mixed(0)?)?);
        assert_eq!(world.gather(&b"ab"[..world.rank()])?, [&b""[..], b"a", b"ab"]);

        let error = grad(&sum.single, |x| world.sum(x)?.sum_all()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        Ok(())
    });
}

#[test]
#[ignore = "needs mpirun"]
fn each_example_counts_once_an_epoch_and_each_batch_is_that_of_one_process() {
    on(3, |world| {
        // The batches have 5, 5 and 2 examples, so the last leaves a rank with none.
        let loader =
            || Ok::<_, overdub::Error>(Loader::new(Tensor::eye(12, DType::F64)?, 5)?.shuffle(3));
        let mut seen = Tensor::zeros([12], DType::F64)?;
        for (part, whole) in loader()?.shard(world)?.epoch(1).zip(loader()?.epoch(1)) {
            let ((part, share), whole) = (part?, whole?);
            let mean = world.sum(&(part.mean(0)? * share)?)?;
            assert!((&mean - whole.mean(0))?.abs()?.max(..)?.item::<f64>()? < 1e-15);
            seen = (seen + mean * whole.size(0)? as f64)?;
        }
        assert!((seen - 1.0)?.abs()?.max(..)?.item::<f64>()? < 1e-15);
        Ok(())
    });
}

#[test]
#[ignore = "needs mpirun"]
fn ranks_on_one_host_divide_its_cores() {
    on(2, |world| {
        let cores = std::thread::available_parallelism()?.get();
        assert_eq!((overdub::threads(), world.neighbors()), ((cores / 2).max(1), &[0, 1][..]));
        Ok(())
    });
}
