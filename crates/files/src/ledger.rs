//! Tracking a command's outputs, so that none overwrites another, or one of the inputs.

use std::path::Path;
use std::sync::Arc;

use crate::error::{in_file, refuse};
use crate::identity::{FileId, target_of};
use crate::output::Claim;
use crate::{Backup, Output, OutputFolder, Result, lock, seal};

/// The list of a command's outputs. The command claims them here first, and then declares each
/// input before it does any work. The claims last as long as the ledger.
#[derive(Debug, Default)]
pub struct Ledger {
    outputs: Vec<Output>,
    claims: Vec<Arc<Claim>>,
}

impl Ledger {
    /// Claims a file as [`Output::claim`] does, and fails if another of this command's results goes
    /// there.
    pub fn claim(&mut self, path: &Path) -> Result<Output> {
        in_file(path, || {
            let id = FileId::of(&lock::path_for(&target_of(path)?));
            if id.is_some() && self.claims.iter().any(|claim| claim.lock.id() == id) {
                return refuse(
                    "another of the results goes there too; give each a name of its own",
                );
            }
            Ok(())
        })?;
        let output = Output::claim(path)?;
        self.claims.extend(output.claim.clone());
        self.outputs.push(output.clone());
        Ok(output)
    }

    /// Claims a folder, which is created if need be.
    pub fn claim_folder(&mut self, path: &Path) -> Result<OutputFolder> {
        let folder = OutputFolder::claim(path)?;
        self.claims.push(Arc::clone(&folder.claim));
        Ok(folder)
    }

    /// Declares files that the command reads, and fails if one of them is also an output.
    pub fn reads<P: AsRef<Path>>(&self, inputs: &[P]) -> Result<()> {
        self.outputs.iter().try_for_each(|output| output.check_against(inputs))
    }

    /// Declares the files that were found in a folder of data. Unlike [`reads`](Self::reads), it
    /// lets an output replace a result that an earlier run left among them.
    pub fn found<P: AsRef<Path>>(&self, inputs: &[P]) -> Result<()> {
        let mut outputs = self.outputs.iter().filter(|output| !seal::is_sealed(output.path()));
        outputs.try_for_each(|output| output.check_against(inputs))
    }

    /// Takes the backups that the user hasn't been told about yet.
    pub fn take_backups(&self) -> impl Iterator<Item = Backup> {
        self.claims.iter().flat_map(|claim| std::iter::from_fn(|| claim.take_backup()))
    }
}
