//! `--profile`, `--trace` and `--check-finite`.

use std::path::Path;
use std::sync::Arc;

use overdub::contexts::debug::CheckFinite;
use overdub::contexts::profile::{By, Profile};
use overdub::{Result, checkpoint, within};

use crate::arguments::Watch;
use crate::{check_output, note_lines};

impl Watch {
    /// `files` are those that the trace must not replace. What was measured is shown even if `body` fails.
    pub(crate) fn around<R>(&self, files: &[&Path], body: impl FnOnce() -> Result<R>) -> Result<R> {
        let is_first = overdub::distributed::rank() == 0;
        self.trace.iter().filter(|_| is_first).try_for_each(|trace| check_output(trace, files))?;
        let checked = || if self.check_finite { within(CheckFinite::new(), body) } else { body() };
        if !is_first || !self.profile && self.trace.is_none() {
            return checked();
        }
        let profile = Arc::new(Profile::new());
        let outcome = within(Arc::clone(&profile), checked);
        if self.profile {
            note_lines(format_args!(
                "{:.15}\n\n{:.15}",
                profile.table(By::Op),
                profile.table(By::Layer)
            ));
        }
        let written = self.trace.iter().try_for_each(|trace| {
            checkpoint::write_whole(trace, profile.chrome_trace().as_bytes())
        });
        outcome.and_then(|result| written.map(|()| result))
    }
}
