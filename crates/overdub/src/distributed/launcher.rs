//! Telling from the environment whether this process is one of several ranks.

use std::fmt;

/// The environment variables in which each launcher gives the number of ranks and this rank. An
/// `mpirun` inside a Slurm job inherits Slurm's variables, so those come last. A batch script has
/// `SLURM_NTASKS` though it is one process, so the step's task count is used instead.
const VARIABLES: [[&str; 2]; 4] = [
    ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"],
    ["PMI_SIZE", "PMI_RANK"],
    ["MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"],
    ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID"],
];

/// A launcher that has started several ranks.
pub(super) struct Launcher {
    variable: &'static str,
    pub(super) size: usize,
    pub(super) rank: usize,
}

impl Launcher {
    pub(super) fn find() -> Option<Self> {
        let number = |name| std::env::var(name).ok()?.trim().parse().ok();
        let read = |[variable, rank]: [&'static str; 2]| {
            Some(Self { variable, size: number(variable)?, rank: number(rank).unwrap_or(0) })
        };
        VARIABLES.into_iter().find_map(read).filter(|launcher| launcher.size > 1)
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a launcher has started {} ranks (says {})", self.size, self.variable)
    }
}
