//! Keeping a model's worst mistakes, to show in a report.

/// How many mistakes are kept.
const CAPACITY: usize = 24;

/// The most severe of the mistakes that it has been offered.
#[derive(Clone, Debug)]
pub struct WorstMistakes<T>(Vec<(f32, T)>);

impl<T> Default for WorstMistakes<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> WorstMistakes<T> {
    /// Keeps a mistake if it is among the worst so far. A severity of 0 means that nothing was wrong.
    pub fn offer(&mut self, severity: f32, mistake: impl FnOnce() -> T) {
        let place = self.0.partition_point(|(worse, _)| *worse >= severity);
        if severity > 0.0 && place < CAPACITY {
            self.0.insert(place, (severity, mistake()));
            self.0.truncate(CAPACITY);
        }
    }

    /// The mistakes, worst first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|(_, mistake)| mistake)
    }
}
