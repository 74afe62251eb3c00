//! The kernel that holds whole rows in registers, so that a norm or a softmax reads its input once.
//!
//! A *team* of threads shares each row, and takes its vectors in turn.

use overdub_core::{Result, Tensor};

use super::circuit::{Circuit, Evaluation, Lanes, Part, Wire, lane};
use super::fold::Fold;
use super::streams::{self, Streams};
use super::{Job, wide};
use crate::grid::{GROUP_SIZE, WARP};
use crate::language::{Variable, lanewise, unravel};
use crate::{Grid, Value, constant, group, kernel, select, thread_in_group};

/// The most elements of a row that a thread holds, without and with sums down the columns.
const MAX_HELD: [usize; 2] = [32, 16];
/// The most vectors that a thread holds. Each has its own copy of the code.
const MAX_VECTORS: usize = 8;
/// While there are column sums, each team takes several rows in turn, so that there are few partial
/// sums to write. These are the teams that keep a large GPU busy, and the most rows for each.
const TEAMS: usize = 512;
const MAX_TURNS: usize = 16;

/// Whether a group can hold a row of this length.
pub(super) fn holds(len: usize) -> bool {
    let most = if len.is_multiple_of(4) { MAX_HELD[1] } else { MAX_VECTORS };
    (2..=GROUP_SIZE * most).contains(&len)
}

struct Rows<'a> {
    streams: Streams,
    part: Part<'a>,
    count: usize,
    lanes: usize,
    /// The number of vectors in a row, and in each thread.
    vectors: usize,
    held: usize,
    team: usize,
    turns: usize,
}

impl<'a> Rows<'a> {
    fn new(streams: Streams, part: Part<'a>, sums_columns: bool) -> Self {
        let (count, widest) = (streams.sizes[0].iter().product::<usize>(), streams.lanes());
        let share = |lanes: usize| {
            let vectors = streams.inner_vectors(lanes)[0];
            let most = (MAX_HELD[usize::from(sums_columns)] / lanes).min(MAX_VECTORS);
            let team =
                vectors.div_ceil(most).max(vectors.min(WARP)).next_power_of_two().min(GROUP_SIZE);
            (lanes, vectors, team, vectors.div_ceil(team))
        };
        // Shorter vectors may divide a row more evenly, and so take fewer registers.
        let choices = [widest, widest.min(4)].map(share).into_iter();
        let (lanes, vectors, team, held) = choices
            .min_by_key(|&(lanes, _, team, held)| lanes * team * held)
            .expect("there are two");
        let turns = if sums_columns { (count / TEAMS).clamp(1, MAX_TURNS) } else { 1 };
        Self { streams, part, count, lanes, vectors, held, team, turns }
    }

    fn groups(&self) -> usize {
        self.count.div_ceil(self.turns * GROUP_SIZE / self.team)
    }

    /// Returns the lanes of each leaf along the thread's part of a row.
    fn load(&self, row: &[Value], columns: &[Column]) -> Vec<Lanes> {
        let vectors = lanewise(self.held, |k| {
            self.streams.load(&[row, &[columns[k].index]].concat(), self.lanes)
        });
        let leaf = |leaf: usize| match vectors[0][leaf].len() == self.lanes {
            true => vectors.iter().flat_map(|vector| vector[leaf].clone()).collect(),
            false => vectors[0][leaf].clone(),
        };
        (0..vectors[0].len()).map(leaf).collect()
    }

    fn evaluate(&self, row: &[Value], columns: &[Column]) -> Evaluation<'a> {
        self.part.evaluate_row(self.load(row, columns), &|fold, operands| {
            let accumulator = fold.accumulator();
            let is_real = |index: usize| columns[index / self.lanes].is_real;
            lanewise(self.held * self.lanes, |index| {
                accumulator.take(operands, index, is_real(index))
            });
            accumulator.results(self.team, 1)
        })
    }

    /// Returns the lanes of the thread's `k`th vector.
    fn vector(&self, values: &[Value], k: usize) -> Lanes {
        (k * self.lanes..(k + 1) * self.lanes).map(|index| lane(values, index)).collect()
    }
}

/// One of the vectors that a thread holds. If it would be past the row's end, it repeats the last.
struct Column {
    index: Value,
    is_real: Value,
}

#[kernel(crate = "crate")]
impl Rows<'_> {
    fn column(&self, k: usize) -> Column {
        let index = thread_in_group() % constant(self.team) + constant(k * self.team);
        let is_real = if (k + 1) * self.team <= self.vectors { true } else { index < self.vectors };
        Column { index: select(is_real, index, self.vectors - 1), is_real }
    }

    /// Stores `wires` in the streams, and each team's sums of `terms` in a row of `partials`.
    fn run(&self, wires: &[Wire], terms: &[Wire], partials: &[Tensor]) {
        let team = constant(self.team);
        let slot = group() * (GROUP_SIZE / team) + thread_in_group() / team;
        let columns = Vec::from_iter((0..self.held).map(|k| self.column(k)));
        let zeros = |y: &Tensor| {
            Vec::from_iter((0..self.lanes).map(|_| Variable::new(constant(0).cast(y.dtype()))))
        };
        let sums =
            Vec::from_iter(columns.iter().map(|_| Vec::from_iter(partials.iter().map(zeros))));
        let do_row = |row: Value| {
            // A team without a row repeats the last, since every thread must reach each barrier.
            let (is_real, at) =
                (row < self.count, unravel(row.min(self.count - 1), &self.streams.sizes[0]));
            let values = self.evaluate(&at, &columns);
            for ((k, column), sums) in columns.iter().enumerate().zip(&sums) {
                if is_real & column.is_real {
                    let vectors = Vec::from_iter(
                        wires.iter().map(|wire| self.vector(values.unrounded(*wire), k)),
                    );
                    self.streams.store(
                        &[&at[..], &[column.index]].concat(),
                        self.lanes,
                        vectors.iter().map(Vec::as_slice),
                    );
                    for (sums, term) in sums.iter().zip(values.operands(terms)) {
                        sums.iter()
                            .zip(self.vector(&term, k))
                            .for_each(|(sum, term)| sum.set(sum.get() + term));
                    }
                }
            }
        };
        if terms.is_empty() {
            return do_row(slot);
        }
        for turn in 0..self.turns {
            do_row(slot * self.turns + turn);
        }
        for (column, sums) in columns.iter().zip(&sums) {
            if column.is_real {
                for (y, sums) in partials.iter().zip(sums) {
                    let sums = Vec::from_iter(sums.iter().map(Variable::get));
                    streams::store(&mut y.clone(), &[slot, column.index], self.lanes, &sums);
                }
            }
        }
    }
}

impl Job<'_> {
    /// Writes each of `wires` to its tensor, which has `shape`. Returns the values of `column_sums`.
    pub(super) fn map_rows(
        self,
        circuit: &Circuit,
        shape: &[usize],
        (wires, outputs): (&[Wire], &[&Tensor]),
        column_sums: &[Wire],
    ) -> Result<Vec<Tensor>> {
        let terms = Vec::from_iter(column_sums.iter().filter_map(|&sum| circuit.column_term(sum)));
        let (part, last) = (circuit.part(&[wires, &terms].concat()), shape.len() - 1);
        let streams =
            Streams::new(outputs, &part.tensors(), shape, [&Vec::from_iter(0..last), &[last]])?;
        let rows = Rows::new(streams, part, !terms.is_empty());
        let blank = |&sum| {
            self.blank(
                &[rows.groups() * GROUP_SIZE / rows.team, shape[last]],
                wide(circuit.dtype(sum)),
            )
        };
        let partials = column_sums.iter().map(blank).collect::<Result<Vec<_>>>()?;
        let writes = Vec::from_iter(outputs.iter().copied().chain(&partials));
        self.launch(Grid::groups(rows.groups(), GROUP_SIZE), &writes, &rows.part.reads(), || {
            rows.run(wires, &terms, &partials)
        })?;
        let mut sums = Vec::new();
        for (pair, wires) in partials.chunks(2).zip(column_sums.chunks(2)) {
            let (dtype, result) = (pair[0].dtype(), circuit.dtype(wires[0]));
            let fold = match pair.len() {
                1 => Fold::sums::<1>(dtype).giving([result], |sums| [sums[0]]),
                _ => Fold::sums::<2>(dtype).giving([result; 2], |sums| [sums[0], sums[1]]),
            };
            sums.extend(self.fold(&Vec::from_iter(pair), &[0], &fold)?);
        }
        sums.iter().map(|y| y.storage().clone().into_tensor(&shape[last..])).collect()
    }
}
