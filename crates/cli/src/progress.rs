//! Showing how training goes, on standard error.

use std::time::{Duration, Instant};

use indicatif::{FormattedDuration, ProgressBar, ProgressStyle};
use overdub::vision::{Event, Progress};

/// The bar's length.
const TICKS: f64 = 1000.0;
/// Where there is no bar, the time between lines while photos are read.
const READ_INTERVAL: Duration = Duration::from_secs(5);

/// A bar on a terminal, and a line for each epoch anywhere.
pub(crate) struct Display {
    bar: ProgressBar,
    has_stepped: bool,
    /// When the last line about reading photos was written.
    last_read: Option<Instant>,
}

impl Display {
    pub(crate) fn new() -> Self {
        let style =
            ProgressStyle::with_template("{wide_bar} {msg}").expect("the template is valid");
        Self {
            bar: ProgressBar::new(TICKS as u64).with_style(style),
            has_stepped: false,
            last_read: None,
        }
    }

    pub(crate) fn update(&mut self, event: Event<'_>) {
        match event {
            Event::Note(line) => self.say(line),
            Event::Skipped(notice) => self.say(notice),
            Event::Read { examples: photos, of, .. } => {
                let line = format!("read {photos} of {of} photos");
                if self.bar.is_hidden()
                    && self.last_read.is_none_or(|time| time.elapsed() >= READ_INTERVAL)
                {
                    self.say(&line);
                    self.last_read = Some(Instant::now());
                }
                self.show(photos as f64 / of as f64, line);
            }
            Event::Step(Progress {
                epoch, epochs, loss, speed, share, time_left, ended, ..
            }) => {
                let start = format!("epoch {epoch}/{epochs}  loss {loss:.4}");
                let end = format!("{speed:.0} images/s  {} left", FormattedDuration(time_left));
                if let Some(ended) = ended {
                    let scores = ended
                        .validation
                        .map_or(String::new(), |scores| format!("validation {scores}  "));
                    self.say(format_args!("{start}  {scores}{end}"));
                }
                self.show(share, format!("{start}  {end}"));
                self.has_stepped = true;
            }
            _ => {}
        }
    }

    /// Clears the bar, and returns whether any step was taken.
    pub(crate) fn finish(self) -> bool {
        self.bar.finish_and_clear();
        self.has_stepped
    }

    fn say(&self, line: impl std::fmt::Display) {
        self.bar.suspend(|| crate::note(line));
    }

    fn show(&self, share: f64, message: String) {
        self.bar.set_message(message);
        self.bar.set_position((share * TICKS) as u64);
    }
}
