//! Open MPI's launcher, kept to this machine.

use std::process::Command;

/// It takes the program next. Its ranks talk through shared memory and the loopback only, and a job that
/// hangs is ended after five minutes.
pub(crate) fn mpirun(ranks: usize) -> Command {
    let mut command = Command::new("mpirun");
    command.args(["-n", &ranks.to_string(), "--oversubscribe", "--bind-to", "none"]);
    command.args(["--allow-run-as-root", "--timeout", "300"]);
    for setting in ["pml ob1", "btl self,vader", "oob_tcp_if_include lo", "plm isolated"] {
        command.arg("--mca").args(setting.split(' '));
    }
    command.env_remove("OVERDUB_THREADS");
    command
}
