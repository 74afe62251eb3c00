//! Kernels that launch kernels, through a queue on the device, which every target can have.
//!
//! A queue holds its count of records, and then a column for each word of a record. A record has
//! the number of threads that the child needs, and the values that it captures from its parent. The
//! child's program has a fixed grid, whose groups divide the records among themselves, so the host
//! never has to read back a size.

use overdub_core::ErrorKind;

use super::arrays::Array;
use super::checks::{Complaint, require};
use super::flow::when;
use super::operators::{binary, bitcast, cast};
use super::threads::{group, group_size, thread_in_group};
use super::trace::{self, Buffer, fail};
use super::value::{Computed, Value, constant};
use crate::grid::{GROUP_SIZE, MAX_THREADS};
use crate::ir::{Atomic, Binary, Element, Kind};
use crate::{Grid, kernel};

/// The number of groups that run the children of one `spawn` site. It is enough to fill a large
/// GPU.
const GROUPS: usize = 512;
/// The records that a queue has room for, if its launch has fewer threads than that.
const MIN_CAPACITY: usize = 1 << 16;
const MAX_DEPTH: usize = 8;

#[derive(Clone, Copy)]
struct Queue {
    buffer: usize,
    capacity: usize,
}

/// The values that a child captures from its parent, and where it reads them.
pub(super) struct Inheritance {
    queue: Queue,
    /// The index of the record that this thread is working on.
    record: Value,
    /// The captured values. Each takes two columns of the queue, whatever its size.
    values: Vec<Computed>,
}

impl Queue {
    fn array(self) -> Array {
        Array::buffer(self.buffer, Element::Whole(Kind::I32))
    }

    #[kernel(crate = "crate")]
    fn index(self, column: Value, record: Value) -> Value {
        1 + column * self.capacity + record
    }

    #[kernel(crate = "crate")]
    fn write(self, position: usize, record: Value, value: Value) {
        let store = |half: usize, word| {
            self.array().store(self.index(1 + 2 * position + half, record), word)
        };
        match value.kind() {
            Kind::I64 | Kind::F64 => {
                store(0, bitcast(value, Kind::I64) as i32);
                store(1, (bitcast(value, Kind::I64) >> 32) as i32);
            }
            _ => store(0, bitcast(value.numeric(), Kind::I32)),
        }
    }

    #[kernel(crate = "crate")]
    fn read(self, position: usize, record: Value, kind: Kind) -> Value {
        let load = |half: usize| self.array().load(self.index(1 + 2 * position + half, record));
        match kind {
            Kind::I64 | Kind::F64 => bitcast((load(1) as i64) << 32 | load(0) as u32 as i64, kind),
            Kind::Bool => load(0) != 0,
            _ => bitcast(load(0), kind),
        }
    }

    /// Calls `work` with each record and each of its threads. When there are few records, several
    /// groups share each one.
    #[kernel(crate = "crate")]
    fn serve(self, work: impl FnOnce(Value, Value)) {
        let count = self.array().load(constant(0)).min(self.capacity);
        let crew = (GROUPS / count.max(constant(1))).max(constant(1));
        let (crews, my_crew) = (GROUPS / crew, group() / crew);
        let work = std::cell::Cell::new(Some(work));
        if my_crew < crews {
            for record in (my_crew..count).step_by(crews) {
                let threads = self.array().load(self.index(constant(0), record));
                let first = group() % crew * group_size() + thread_in_group();
                for thread in (first..threads).step_by(crew * group_size()) {
                    work.take().into_iter().for_each(|work| work(record, thread));
                }
            }
        }
    }
}

/// Launches `threads` threads that each run `child`, in which [`thread`](super::thread) counts from 0.
///
/// `child` can use the kernel's arguments and the values around it, and can launch children too.
/// All children run after their parent's whole grid has finished, and before the launch's results
/// can be read. One call site can launch as many children as the launch has threads, and at least
/// 65,536.
#[track_caller]
pub fn spawn(threads: impl Into<Value>, child: impl FnOnce()) {
    if trace::with(|trace| trace.frames.len() > MAX_DEPTH || trace.has_failed()) {
        return fail(ErrorKind::Invalid, format_args!("children may be nested {MAX_DEPTH} deep"));
    }
    let queue = trace::with(|trace| {
        trace.buffers.push(Buffer::Queue(0));
        Queue {
            buffer: trace.buffers.len() - 1,
            capacity: trace.grid.thread_count().max(MIN_CAPACITY),
        }
    });
    let mut values = Vec::new();
    trace::stage(Grid::threads(GROUPS * GROUP_SIZE), || {
        queue.serve(|record, thread| {
            trace::with(|trace| {
                trace.frame().thread = Some(thread);
                trace.frame().inheritance = Some(Inheritance { queue, record, values: Vec::new() });
            });
            child();
            values = trace::with(|trace| trace.frame().inheritance.take())
                .map_or(Vec::new(), |child| child.values);
        });
    });
    let words = 1 + (1 + 2 * values.len()) * queue.capacity;
    if words > MAX_THREADS {
        return fail(
            ErrorKind::Unsupported,
            "so large a launch has no room for its children's values",
        );
    }
    trace::with(|trace| trace.buffers[queue.buffer] = Buffer::Queue(words));

    let threads = threads.into().typed(Kind::I32).min(constant(MAX_THREADS));
    let record = super::Variable::new(constant(0));
    let wants_any = binary(Binary::Lt, constant(0), threads);
    when(wants_any, || record.set(queue.array().atomic(Atomic::Add, constant(0), constant(1))));
    let record = record.get();
    let has_room = binary(Binary::Lt, cast(record, Kind::U32), queue.capacity);
    require(has_room, Complaint::Children, record, queue.capacity.into());
    when(binary(Binary::And, wants_any, has_room), || {
        queue.array().store(queue.index(constant(0), record), threads);
        values
            .into_iter()
            .enumerate()
            .for_each(|(position, argument)| queue.write(position, record, argument.into()));
    });
}

/// Captures a parent's value, and returns the child's copy, which is read from the queue.
pub(super) fn inherited(value: Computed) -> Value {
    let place = trace::with(|trace| {
        let Inheritance { queue, record, values } = trace.frame().inheritance.as_mut()?;
        if !values.contains(&value) {
            values.push(value);
        }
        Some((*queue, values.iter().position(|queued| *queued == value)?, *record))
    });
    place.map_or(Value::zero(value.kind), |(queue, position, record)| {
        queue.read(position, record, value.kind)
    })
}
