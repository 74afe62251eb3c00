//! The diagnostics `--profile`, `--trace` and `--check-finite`.

use std::sync::Arc;

use overdub::contexts::debug::CheckFinite;
use overdub::contexts::profile::{By, Profile};
use overdub::{Result, distributed, within};
use overdub_files::{Ledger, Output, Seal};

use crate::arguments::DiagnosticOptions;
use crate::note_lines;

/// The last member of the trace's JSON object.
const TRACE_SEAL: Seal = Seal(|checksum| format!(",\"checksum\":\"{checksum}\"}}\n").into());

/// The diagnostics that this rank runs. Only rank 0 profiles.
pub(crate) struct Diagnostics {
    shows_profile: bool,
    trace: Option<Output>,
    checks_finite: bool,
}

impl DiagnosticOptions {
    pub(crate) fn claim(&self, ledger: &mut Ledger) -> Result<Diagnostics> {
        let is_first = distributed::rank() == 0;
        let trace = self.trace.as_deref().filter(|_| is_first);
        Ok(Diagnostics {
            shows_profile: self.profile && is_first,
            trace: trace.map(|trace| ledger.claim(trace)).transpose()?,
            checks_finite: self.check_finite,
        })
    }
}

impl Diagnostics {
    /// Runs `body` under the diagnostics. Their results are shown and written even if it fails, so
    /// the ledger must already know all of the command's inputs.
    pub(crate) fn around<R>(&self, body: impl FnOnce() -> Result<R>) -> Result<R> {
        let checked = || if self.checks_finite { within(CheckFinite::new(), body) } else { body() };
        if !self.shows_profile && self.trace.is_none() {
            return checked();
        }
        let profile = Arc::new(Profile::new());
        let outcome = within(Arc::clone(&profile), checked);
        if self.shows_profile {
            note_lines(format_args!(
                "{:.15}\n\n{:.15}",
                profile.table(By::Op),
                profile.table(By::Layer)
            ));
        }
        let written = self.trace.iter().try_for_each(|trace| {
            let json = profile.chrome_trace();
            trace.write_sealed(TRACE_SEAL, json.trim_end_matches(['\n', '}']).as_bytes())
        });
        outcome.and_then(|result| Ok(written.map(|()| result)?))
    }
}
