//! Python's pickle format, read as data: a call is noted down, and never made.
//!
//! Objects refer to each other by number, so neither cycles nor depth can do harm. Each takes a byte of the file or more.

use super::stream::{Parsed, Stream, refuse};
use std::{collections::HashMap, io::Read};

pub(super) type Id = usize;

pub(super) enum Object {
    None,
    Int(i64),
    Text(String),
    /// A tuple, a list or a set.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// `module.name`
    Global(String),
    Call {
        function: Id,
        arguments: Id,
    },
    /// A reference to something that is stored outside the pickle.
    Persistent(Id),
    /// A float, bytes or a very large integer.
    Other,
}

pub(super) struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
}

const LONGEST_NAME: usize = 256;
/// A byte of a pickle can take sixty in memory, so these are not left to the file's size. A tensor takes some 32 opcodes.
const MOST_OPCODES: usize = 1 << 22;
pub(super) const MOST_BYTES: u64 = 64 << 20;
pub(super) const TOO_LARGE: &str = "its pickle is too large for a state dict: it passes 64 MiB or 4,194,304 opcodes";

impl Pickle {
    /// Reads one pickle, and stops at its end. A global that is not `allowed` is an error.
    pub fn read(stream: &mut Stream<impl Read>, allowed: fn(&str) -> bool) -> Parsed<Pickle> {
        let mut machine =
            Machine { objects: Vec::new(), stack: Vec::new(), marks: Vec::new(), memo: HashMap::new(), allowed };
        let most = stream.most;
        for _ in 0..MOST_OPCODES {
            match stream.array("the pickle")? {
                [b'.'] => return Ok(Pickle { root: machine.pop()?, objects: machine.objects }),
                _ if most - stream.most > MOST_BYTES => break,
                [opcode] => machine.run(opcode, stream)?,
            }
        }
        Err(TOO_LARGE.into())
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Object::Sequence(items) = &self.objects[id] { Some(items) } else { None }
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) = &self.objects[id] { Some(text) } else { None }
    }

    pub fn global(&self, id: Id) -> Option<&str> {
        if let Object::Global(name) = &self.objects[id] { Some(name) } else { None }
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        if let Object::Int(number) = self.objects[id] { number.try_into().ok() } else { None }
    }
}

struct Machine {
    objects: Vec<Object>,
    stack: Vec<Id>,
    /// Heights of the stack.
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
    allowed: fn(&str) -> bool,
}

const MALFORMED: &str = "it is corrupt: its pickle is malformed";

/// A little-endian unsigned number of `N` bytes.
fn unsigned<const N: usize>(stream: &mut Stream<impl Read>) -> Parsed<u64> {
    Ok(stream.array::<N>("the pickle")?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

fn line(stream: &mut Stream<impl Read>) -> Parsed<String> {
    let mut bytes = Vec::new();
    while bytes.len() <= LONGEST_NAME {
        match stream.array("the pickle")? {
            [b'\n'] => return Ok(String::from_utf8_lossy(&bytes).into_owned()),
            [byte] => bytes.push(byte),
        }
    }
    Err(MALFORMED.into())
}

/// As many bytes as the `N` before them say.
fn counted<const N: usize>(stream: &mut Stream<impl Read>) -> Parsed<Vec<u8>> {
    let len = unsigned::<N>(stream)?;
    if (MOST_BYTES..=stream.most).contains(&len) {
        return Err(TOO_LARGE.into());
    }
    stream.bytes(len, "a string in the pickle")
}

fn text(bytes: Vec<u8>) -> Object {
    Object::Text(String::from_utf8_lossy(&bytes).into_owned())
}

/// Little-endian, in two's complement.
fn long(bytes: Vec<u8>) -> Object {
    let sign = if bytes.last().is_some_and(|&last| last >= 0x80) { -1 } else { 0 };
    let number = || bytes.iter().rev().fold(sign, |number: i64, &byte| number << 8 | i64::from(byte));
    if bytes.len() <= 8 { Object::Int(number()) } else { Object::Other }
}

impl Machine {
    /// The comments give each opcode's name in Python's `pickletools`.
    fn run(&mut self, opcode: u8, stream: &mut Stream<impl Read>) -> Parsed<()> {
        let object = match opcode {
            b'N' => Object::None,
            0x88 | 0x89 => Object::Int((opcode == 0x88).into()), // NEWTRUE, NEWFALSE
            b'K' => Object::Int(unsigned::<1>(stream)? as i64),  // BININT1
            b'M' => Object::Int(unsigned::<2>(stream)? as i64),  // BININT2
            b'J' => Object::Int((unsigned::<4>(stream)? as i32).into()), // BININT
            0x8a => long(counted::<1>(stream)?),                 // LONG1
            b'G' => unsigned::<8>(stream).map(|_| Object::Other)?, // BINFLOAT
            b'C' => counted::<1>(stream).map(|_| Object::Other)?, // SHORT_BINBYTES
            b'B' => counted::<4>(stream).map(|_| Object::Other)?, // BINBYTES
            b'U' | 0x8c => text(counted::<1>(stream)?),          // SHORT_BINSTRING, SHORT_BINUNICODE
            b'T' | b'X' => text(counted::<4>(stream)?),          // BINSTRING, BINUNICODE
            b'}' => Object::Dict(Vec::new()),
            b')' | b']' | 0x8f => Object::Sequence(Vec::new()), // EMPTY_TUPLE, EMPTY_LIST, EMPTY_SET
            0x85..=0x87 => Object::Sequence(self.take(usize::from(opcode - 0x84))?), // TUPLE1 to TUPLE3
            b't' | 0x91 => Object::Sequence(self.take_marked()?), // TUPLE, FROZENSET
            b'Q' => Object::Persistent(self.pop()?),            // BINPERSID
            b'c' => self.global(&line(stream)?, &line(stream)?)?, // GLOBAL
            0x93 => {
                // STACK_GLOBAL
                let (name, module) = (self.pop()?, self.pop()?);
                match (&self.objects[module], &self.objects[name]) {
                    (Object::Text(module), Object::Text(name)) => self.global(module, name)?,
                    _ => return Err(MALFORMED.into()),
                }
            }
            b'R' | 0x81 => self.call()?, // REDUCE, NEWOBJ
            _ => return self.rearrange(opcode, stream),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    /// The opcodes that make no object.
    fn rearrange(&mut self, opcode: u8, stream: &mut Stream<impl Read>) -> Parsed<()> {
        match opcode {
            0x80 => unsigned::<1>(stream).map(drop)?, // PROTO
            0x95 => unsigned::<8>(stream).map(drop)?, // FRAME
            b'(' => self.marks.push(self.stack.len()),
            // BUILD sets attributes, such as a state dict's `_metadata`.
            b'b' => self.pop().map(drop)?,
            b'q' => self.remember(unsigned::<1>(stream)?)?, // BINPUT
            b'r' => self.remember(unsigned::<4>(stream)?)?, // LONG_BINPUT
            0x94 => self.remember(self.memo.len() as u64)?, // MEMOIZE
            b'h' => self.recall(unsigned::<1>(stream)?)?,   // BINGET
            b'j' => self.recall(unsigned::<4>(stream)?)?,   // LONG_BINGET
            b'a' | b's' | b'e' | b'u' | 0x90 => {
                let new = match opcode {
                    b'a' => self.take(1)?,    // APPEND
                    b's' => self.take(2)?,    // SETITEM
                    _ => self.take_marked()?, // APPENDS, SETITEMS, ADDITEMS
                };
                match (&mut self.objects[*self.stack.last().ok_or(MALFORMED)?], opcode) {
                    (Object::Dict(items), b's' | b'u') if new.len() % 2 == 0 => items.extend(new),
                    (Object::Sequence(items), b'a' | b'e' | 0x90) => items.extend(new),
                    _ => return Err(MALFORMED.into()),
                }
            }
            _ => refuse!("it is corrupt, or not a state dict: its pickle has the opcode {opcode:#04x}"),
        }
        Ok(())
    }

    fn global(&self, module: &str, name: &str) -> Parsed<Object> {
        let full = format!("{module:.LONGEST_NAME$}.{name:.LONGEST_NAME$}");
        if !(self.allowed)(&full) {
            refuse!(
                "it refers to {}, which is no part of a state dict that oxyfuse reads. Nothing in it was run. \
                 Save `model.state_dict()` alone",
                full.escape_debug()
            );
        }
        Ok(Object::Global(full))
    }

    /// An `OrderedDict` becomes a dict, since items are added to it afterwards.
    fn call(&mut self) -> Parsed<Object> {
        let (arguments, function) = (self.pop()?, self.pop()?);
        if !matches!(&self.objects[function], Object::Global(name) if name == "collections.OrderedDict") {
            return Ok(Object::Call { function, arguments });
        }
        // Python 2 gives the items as a list of pairs. They are moved, so that one list cannot fill many dicts.
        let pairs = match &self.objects[arguments] {
            Object::Sequence(arguments) if arguments.is_empty() => Vec::new(),
            Object::Sequence(arguments) => {
                let list = arguments[0];
                let Object::Sequence(pairs) = &mut self.objects[list] else { return Err(MALFORMED.into()) };
                std::mem::take(pairs)
            }
            _ => return Err(MALFORMED.into()),
        };
        let pair = |id: Id| match &self.objects[id] {
            Object::Sequence(pair) if pair.len() == 2 => Ok([pair[0], pair[1]]),
            _ => Err(MALFORMED),
        };
        Ok(Object::Dict(pairs.into_iter().map(pair).collect::<Result<Vec<_>, _>>()?.concat()))
    }

    fn remember(&mut self, key: u64) -> Parsed<()> {
        self.memo.insert(key, *self.stack.last().ok_or(MALFORMED)?);
        Ok(())
    }

    fn recall(&mut self, key: u64) -> Parsed<()> {
        self.stack.push(*self.memo.get(&key).ok_or(MALFORMED)?);
        Ok(())
    }

    fn pop(&mut self) -> Parsed<Id> {
        Ok(self.stack.pop().ok_or(MALFORMED)?)
    }

    fn take(&mut self, count: usize) -> Parsed<Vec<Id>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or(MALFORMED)?))
    }

    fn take_marked(&mut self) -> Parsed<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.take(count.ok_or(MALFORMED)?)
    }
}
