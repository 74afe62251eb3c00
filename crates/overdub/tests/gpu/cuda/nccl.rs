//! Connecting through NCCL, and doing without it. The other ranks are played by the test.

use overdub::prelude::*;
use overdub_cuda::Nccl;

use super::cuda;
use super::machine::{Calls, Machine};

/// As rank 0 of three, whose others say what it does.
fn among_equals() -> Result<Result<Nccl, String>> {
    Nccl::connect(&cuda(), 0, &mut |greeting| Ok(vec![greeting.to_vec(); 3]))
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn vectors_are_summed_on_the_device() {
    Machine::whole().nccl(221).run(|| {
        let nccl = among_equals()?.unwrap();
        assert_eq!(nccl.to_string(), "NCCL 2.21.1");
        assert_eq!(Calls::take().starting("nccl"), ["ncclGetUniqueId", "ncclCommInitRank 0 of 3"]);
        for dtype in [DType::F32, DType::F64, DType::I64] {
            let x = Tensor::from_vec(vec![1i64, -2, 3, 4], [4])?.cast(dtype)?.to(&cuda())?;
            let (tail, column) = (x.split(0, [1, 3])?.remove(1), x.reshape([2, 2])?.at(1, 1)?);
            for (part, tripled) in [(tail, &[-6, 9, 12][..]), (column, &[-6, 12])] {
                assert_eq!(nccl.sum(&part)?.cast(DType::I64)?.to_vec::<i64>()?, tripled);
            }
        }
        assert_eq!(Calls::take().count("ncclAllReduce"), 6);
        Ok(())
    });
    Machine::whole().nccl(221).set("FAILURES", "ncclAllReduce").run(|| {
        let error = among_equals()?.unwrap().sum(&Tensor::ones([2], DType::F32)?.to(&cuda())?);
        assert!(error.unwrap_err().to_string().contains("gave unhandled system error"));
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn all_ranks_learn_why_one_cannot_use_it() {
    let refused = |outcome: Result<Nccl, String>, part: &str| {
        let reason = outcome.unwrap_err();
        assert!(reason.contains(part), "{reason}");
        Ok(())
    };
    Machine::whole().run(|| refused(among_equals()?, "pip install nvidia-nccl-cu12"));
    let failing = Machine::whole().nccl(221).set("FAILURES", "ncclCommInitRank");
    failing.run(|| refused(among_equals()?, "rank 0 can't use NCCL: ncclCommInitRank gave"));
    Machine::whole().nccl(221).run(|| {
        let mut newer = |greeting: &[u8]| Ok(vec![greeting.to_vec(), [greeting, b"0"].concat()]);
        refused(Nccl::connect(&cuda(), 0, &mut newer)?, "different versions")
    });
    // Rank 1 fails to join, so that the call on rank 0 never returns.
    Machine::whole().nccl(221).set("ABSENT_RANK", "1").run(|| {
        let mut answers = [None, Some(&b"\x01"[..]), Some(b"\x02no route")].into_iter();
        let mut gather = |greeting: &[u8]| {
            Ok(vec![greeting.to_vec(), answers.next().unwrap().unwrap_or(greeting).to_vec()])
        };
        refused(Nccl::connect(&cuda(), 0, &mut gather)?, "rank 1 can't use NCCL: no route")
    });
}
