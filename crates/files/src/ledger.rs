//! All of one command's outputs, so that none can be another, or one of its inputs.

use std::path::Path;
use std::sync::Arc;

use crate::error::{in_file, refuse};
use crate::identity::{FileId, target_of};
use crate::output::Claim;
use crate::{Backup, Output, OutputFolder, Result, lock, seal};

/// A command claims its outputs here first, and then tells of each input before it does any work.
/// The claims last as long as the ledger.
#[derive(Debug, Default)]
pub struct Ledger {
    outputs: Vec<Output>,
    claims: Vec<Arc<Claim>>,
}

impl Ledger {
    /// [`Output::claim`], for a file that isn't another of this command's results.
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

    /// Fails if an output is one of these files, which the command reads.
    pub fn reads<P: AsRef<Path>>(&self, inputs: &[P]) -> Result<()> {
        self.outputs.iter().try_for_each(|output| output.check_against(inputs))
    }

    /// [`reads`](Self::reads), for the files that were found in a folder of data. A result that an
    /// earlier run left among them is no part of the data.
    pub fn found<P: AsRef<Path>>(&self, inputs: &[P]) -> Result<()> {
        let mut outputs = self.outputs.iter().filter(|output| !seal::is_sealed(output.path()));
        outputs.try_for_each(|output| output.check_against(inputs))
    }

    /// The backups that the user has yet to be told of.
    pub fn take_backups(&self) -> impl Iterator<Item = Backup> {
        self.claims.iter().flat_map(|claim| std::iter::from_fn(|| claim.take_backup()))
    }
}
