//! Python's pickle format, protocols 2 to 5, as plain data.
//!
//! A pickle is a program for a stack machine, which Python runs by importing and calling whatever
//! the program names. Here a name stays a name and a call stays a record of its arguments, so
//! nothing in a file can run.
//!
//! The `serde-pickle` crate has neither persistent ids nor calls, which are how PyTorch writes a tensor.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Read};

use overdub_core::{Error, Result, ensure};

use crate::checkpoint::entry::malformed;

/// The same limit as safetensors sets on a header, which also describes every tensor.
const MAX_BYTES: u64 = 100_000_000;
/// A tensor takes about 30 instructions.
const MAX_INSTRUCTIONS: usize = 1 << 22;

/// An object's position in its [`Pickle`]. Objects refer to each other only by these, so one that is
/// shared is held once, and no depth of nesting makes parsing or dropping recurse.
pub(super) type Id = usize;

#[derive(Debug)]
pub(super) enum Object {
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(String),
    /// A list or a tuple.
    Sequence(Vec<Id>),
    /// Keys and values, in turn.
    Dict(Vec<Id>),
    /// Something that Python would import. Its module and its name are texts.
    Global(Id, Id),
    Call(Box<Call>),
    /// A reference to data outside the pickle.
    Persistent(Id),
    /// `None`, bytes, a set, or an integer of over 128 bits.
    Ignored,
}

/// An object that Python would make by calling a function or a class.
#[derive(Debug)]
pub(super) struct Call {
    pub(super) callee: Id,
    pub(super) arguments: Id,
    /// The keys and values, in turn, that are then set on it.
    pub(super) items: Vec<Id>,
    /// Whether it is then given attributes.
    pub(super) has_state: bool,
}

/// The objects of one pickle.
#[derive(Debug, Default)]
pub(super) struct Pickle {
    objects: Vec<Object>,
    stack: Vec<Id>,
    /// The stack's height at each mark that is still open.
    marks: Vec<usize>,
    memo: BTreeMap<u64, Id>,
}

pub(super) fn damaged(cause: &str) -> Error {
    malformed(format!("its pickle is damaged ({cause}); copy it again"))
}

impl Pickle {
    /// Reads one pickle, and returns the object that it stands for. After an error, the objects that
    /// came before it remain.
    pub(super) fn read(&mut self, from: &mut dyn BufRead) -> Result<Id> {
        let mut input = Input(from.take(MAX_BYTES));
        for _ in 0..MAX_INSTRUCTIONS {
            match input.array()? {
                [b'.'] => return self.pop(),
                [code] => self.follow(code, &mut input)?,
            }
        }
        Err(malformed(format!(
            "its pickle has more instructions than the limit of {MAX_INSTRUCTIONS}"
        )))
    }

    /// Follows one instruction. The comments are their names in Python's `pickletools`.
    fn follow(&mut self, code: u8, input: &mut Input<'_>) -> Result<()> {
        match code {
            // PROTO
            0x80 => {
                let protocol = input.unsigned(1)?;
                ensure!(protocol <= 5, Format, "it has pickle protocol {protocol}, not 2 to 5");
            }
            // FRAME
            0x95 => _ = input.unsigned(8)?,
            // MARK, POP, POP_MARK
            b'(' => self.marks.push(self.stack.len()),
            b'0' => _ = self.pop()?,
            b'1' => _ = self.pop_to_mark()?,
            // BINPUT, LONG_BINPUT, MEMOIZE
            b'q' => self.remember(input.unsigned(1)?)?,
            b'r' => self.remember(input.unsigned(4)?)?,
            0x94 => self.remember(self.memo.len() as u64)?,
            // BINGET, LONG_BINGET
            b'h' => self.recall(input.unsigned(1)?)?,
            b'j' => self.recall(input.unsigned(4)?)?,
            // APPEND, SETITEM
            b'a' => self.pop_many(1).and_then(|items| self.append(items))?,
            b's' => self.pop_many(2).and_then(|items| self.set_items(items))?,
            // APPENDS, SETITEMS, ADDITEMS
            b'e' => self.pop_to_mark().and_then(|items| self.append(items))?,
            b'u' => self.pop_to_mark().and_then(|items| self.set_items(items))?,
            0x90 => _ = self.pop_to_mark()?,
            // BUILD
            b'b' => match self.pop().and_then(|_| self.top())? {
                Object::Call(call) => call.has_state = true,
                _ => return Err(damaged("it sets attributes on plain data")),
            },
            _ => {
                let object = self.make(code, input)?;
                let id = self.add(object);
                self.stack.push(id);
            }
        }
        Ok(())
    }

    /// Follows an instruction that makes a new object.
    fn make(&mut self, code: u8, input: &mut Input<'_>) -> Result<Object> {
        Ok(match code {
            // NONE, EMPTY_SET, FROZENSET
            b'N' | 0x8F => Object::Ignored,
            0x91 => self.pop_to_mark().map(|_| Object::Ignored)?,
            // NEWTRUE, NEWFALSE
            0x88 | 0x89 => Object::Bool(code == 0x88),
            // BININT1, BININT2, BININT, LONG1, LONG4
            b'K' => Object::Int(input.unsigned(1)?.into()),
            b'M' => Object::Int(input.unsigned(2)?.into()),
            b'J' => Object::Int(i32::from_le_bytes(input.array()?).into()),
            0x8A => integer(&input.counted(1)?),
            0x8B => integer(&input.counted(4)?),
            // BINFLOAT
            b'G' => Object::Float(f64::from_be_bytes(input.array()?)),
            // SHORT_BINUNICODE, BINUNICODE and BINUNICODE8, with Python 2's SHORT_BINSTRING and BINSTRING
            0x8C | b'U' => text(&input.counted(1)?),
            b'X' | b'T' => text(&input.counted(4)?),
            0x8D => text(&input.counted(8)?),
            // SHORT_BINBYTES, BINBYTES, BINBYTES8, BYTEARRAY8
            b'C' => input.counted(1).map(|_| Object::Ignored)?,
            b'B' => input.counted(4).map(|_| Object::Ignored)?,
            0x8E | 0x96 => input.counted(8).map(|_| Object::Ignored)?,
            // EMPTY_TUPLE, EMPTY_LIST, TUPLE, TUPLE1 to TUPLE3, EMPTY_DICT
            b')' | b']' => Object::Sequence(Vec::new()),
            b't' => Object::Sequence(self.pop_to_mark()?),
            0x85..=0x87 => Object::Sequence(self.pop_many(usize::from(code - 0x84))?),
            b'}' => Object::Dict(Vec::new()),
            // GLOBAL, STACK_GLOBAL
            b'c' => Object::Global(self.add(input.line()?), self.add(input.line()?)),
            0x93 => self.pop_many(2).map(|names| Object::Global(names[0], names[1]))?,
            // REDUCE, NEWOBJ
            b'R' | 0x81 => {
                let (arguments, callee) = (self.pop()?, self.pop()?);
                let call = Call { callee, arguments, items: Vec::new(), has_state: false };
                Object::Call(Box::new(call))
            }
            // BINPERSID
            b'Q' => Object::Persistent(self.pop()?),
            _ => return Err(damaged(&format!("`torch.save` writes no instruction {code:#04x}"))),
        })
    }

    fn add(&mut self, object: Object) -> Id {
        self.objects.push(object);
        self.objects.len() - 1
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let start = self.stack.len().checked_sub(count).filter(|&start| start >= floor);
        Ok(self.stack.split_off(start.ok_or_else(|| damaged("an instruction lacks an operand"))?))
    }

    fn pop(&mut self) -> Result<Id> {
        Ok(self.pop_many(1)?[0])
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let start = self.marks.pop().ok_or_else(|| damaged("an instruction lacks a mark"))?;
        Ok(self.stack.split_off(start))
    }

    fn peek(&mut self) -> Result<Id> {
        self.pop().inspect(|&id| self.stack.push(id))
    }

    fn top(&mut self) -> Result<&mut Object> {
        self.peek().map(|id| &mut self.objects[id])
    }

    fn remember(&mut self, key: u64) -> Result<()> {
        self.peek().map(|id| _ = self.memo.insert(key, id))
    }

    fn recall(&mut self, key: u64) -> Result<()> {
        let id = self.memo.get(&key).ok_or_else(|| damaged("it refers to an unknown object"))?;
        self.stack.push(*id);
        Ok(())
    }

    fn append(&mut self, new: Vec<Id>) -> Result<()> {
        let Object::Sequence(items) = self.top()? else {
            return Err(damaged("it appends to something other than a list"));
        };
        items.extend(new);
        Ok(())
    }

    fn set_items(&mut self, new: Vec<Id>) -> Result<()> {
        match self.top()? {
            _ if new.len() % 2 == 1 => return Err(damaged("a key has no value")),
            Object::Dict(items) => items.extend(new),
            Object::Call(call) => call.items.extend(new),
            _ => return Err(damaged("it sets a key on something other than a dict")),
        }
        Ok(())
    }

    /// Every object that was read, whether or not the result holds it.
    pub(super) fn objects(&self) -> &[Object] {
        &self.objects
    }

    pub(super) fn text(&self, id: Id) -> Result<&str> {
        match &self.objects[id] {
            Object::Text(text) => Ok(text),
            _ => Err(damaged("a name isn't text")),
        }
    }

    pub(super) fn size(&self, id: Id) -> Result<usize> {
        let size =
            if let Object::Int(size) = self.objects[id] { size.try_into().ok() } else { None };
        size.ok_or_else(|| damaged("a size is negative, or no integer"))
    }

    pub(super) fn sequence(&self, id: Id) -> Result<&[Id]> {
        match &self.objects[id] {
            Object::Sequence(items) => Ok(items),
            _ => Err(damaged("a list or a tuple is missing")),
        }
    }

    /// The first `N` items of a list or a tuple.
    pub(super) fn leading<const N: usize>(&self, id: Id) -> Result<[Id; N]> {
        self.sequence(id)?.first_chunk().copied().ok_or_else(|| damaged("a tuple is too short"))
    }
}

/// An integer from its little-endian two's complement.
fn integer(bytes: &[u8]) -> Object {
    let is_negative = bytes.last().is_some_and(|&last| last >= 0x80);
    let mut wide = [if is_negative { 0xFF } else { 0 }; size_of::<i128>()];
    let Some(low) = wide.get_mut(..bytes.len()) else { return Object::Ignored };
    low.copy_from_slice(bytes);
    Object::Int(i128::from_le_bytes(wide))
}

fn text(bytes: &[u8]) -> Object {
    Object::Text(String::from_utf8_lossy(bytes).into_owned())
}

/// The bytes of a pickle, up to [`MAX_BYTES`].
struct Input<'a>(io::Take<&'a mut dyn BufRead>);

impl Input<'_> {
    fn ended(&self) -> Error {
        match self.0.limit() {
            0 => malformed("its pickle is longer than the limit of 100 MB"),
            _ => malformed("it is cut short; copy it again"),
        }
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.0.read_exact(bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => self.ended(),
            _ => error.into(),
        })
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    /// Reads a little-endian number of `width` bytes.
    fn unsigned(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..width]).map(|()| u64::from_le_bytes(bytes))
    }

    /// Reads a length of `width` bytes, and then that many bytes. Memory is only taken as they arrive.
    fn counted(&mut self, width: usize) -> Result<Vec<u8>> {
        let (len, mut bytes) = (self.unsigned(width)?, Vec::new());
        (&mut self.0).take(len).read_to_end(&mut bytes)?;
        if bytes.len() as u64 == len { Ok(bytes) } else { Err(self.ended()) }
    }

    fn line(&mut self) -> Result<Object> {
        let mut bytes = Vec::new();
        self.0.read_until(b'\n', &mut bytes)?;
        bytes.strip_suffix(b"\n").map(text).ok_or_else(|| self.ended())
    }
}
