//! Showing how training goes, on standard error.

use std::time::Instant;

use indicatif::{FormattedDuration, ProgressBar, ProgressStyle};
use overdub::vision::Progress;

/// A bar on a terminal, and a line for each epoch anywhere.
pub(crate) struct Display {
    bar: ProgressBar,
    start: Instant,
}

impl Display {
    pub(crate) fn new() -> Self {
        let style =
            ProgressStyle::with_template("{wide_bar} {msg}").expect("the template is valid");
        Self { bar: ProgressBar::new(1).with_style(style), start: Instant::now() }
    }

    pub(crate) fn update(&self, progress: Progress) {
        let Progress { epoch, epochs, images, images_left, loss, .. } = progress;
        let elapsed = self.start.elapsed();
        let speed = images as f64 / elapsed.as_secs_f64();
        let left = FormattedDuration(elapsed.mul_f64(images_left as f64 / images as f64));
        let line =
            format!("epoch {epoch}/{epochs}  loss {loss:.4}  {speed:.0} images/s  {left} left");
        if progress.ends_epoch {
            self.bar.suspend(|| crate::note(&line));
        }
        self.bar.set_message(line);
        self.bar.set_length(images + images_left);
        self.bar.set_position(images);
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
