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
    /// A tuple, a list, a set, or an object that was filled like a list.
    Sequence(Vec<Id>),
    /// Keys and values in turn, of a dict or of an object that was filled like one.
    Dict(Vec<Id>),
    /// `module.name`
    Global(String),
    /// The result of a call, such as an instance of a class. Its state is usually a dict of attributes, or `None`.
    Call {
        function: Id,
        arguments: Id,
        state: Id,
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

/// The first object of every pickle here.
const NONE: Id = 0;
const LONGEST_NAME: usize = 256;
/// Python writes no integer of more than 4,300 digits as text.
const LONGEST_LINE: usize = 4400;
/// A byte of a pickle can take sixty in memory, so these are not left to the file's size. A tensor takes some 32 opcodes.
const MOST_OPCODES: usize = 1 << 22;
pub(super) const MOST_BYTES: u64 = 64 << 20;
pub(super) const TOO_LARGE: &str = "its pickle is too large for a state dict: it passes 64 MiB or 4,194,304 opcodes";

impl Pickle {
    /// Reads one pickle, and stops at its end.
    pub fn read(stream: &mut Stream<impl Read>) -> Parsed<Pickle> {
        let mut machine =
            Machine { objects: vec![Object::None], stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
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

    /// The function's name, and the arguments.
    pub fn call(&self, id: Id) -> Option<(&str, &[Id])> {
        let &Object::Call { function, arguments, .. } = &self.objects[id] else { return None };
        self.global(function).zip(self.sequence(arguments))
    }

    /// The items of a dict, each with its key if that is text.
    pub fn attributes(&self, id: Id) -> impl Iterator<Item = (Option<&str>, Id)> {
        let items = if let Object::Dict(items) = &self.objects[id] { &items[..] } else { &[] };
        items.chunks(2).map(|item| (self.text(item[0]), item[1]))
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
}

const MALFORMED: &str = "it is corrupt: its pickle is malformed";

/// A little-endian unsigned number of `N` bytes.
fn unsigned<const N: usize>(stream: &mut Stream<impl Read>) -> Parsed<u64> {
    Ok(stream.array::<N>("the pickle")?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

fn line(stream: &mut Stream<impl Read>) -> Parsed<String> {
    let mut bytes = Vec::new();
    while bytes.len() <= LONGEST_LINE {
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

fn global(module: &str, name: &str) -> Object {
    Object::Global(format!("{module:.LONGEST_NAME$}.{name:.LONGEST_NAME$}"))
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
            0x8b => long(counted::<4>(stream)?),                 // LONG4
            b'I' | b'L' => line(stream)?.trim_end_matches('L').parse().map_or(Object::Other, Object::Int), // INT, LONG
            b'G' => unsigned::<8>(stream).map(|_| Object::Other)?, // BINFLOAT
            b'C' => counted::<1>(stream).map(|_| Object::Other)?, // SHORT_BINBYTES
            b'B' => counted::<4>(stream).map(|_| Object::Other)?, // BINBYTES
            0x8e | 0x96 => counted::<8>(stream).map(|_| Object::Other)?, // BINBYTES8, BYTEARRAY8
            0x82 => unsigned::<1>(stream).map(|_| Object::Other)?, // EXT1
            0x83 => unsigned::<2>(stream).map(|_| Object::Other)?, // EXT2
            0x84 => unsigned::<4>(stream).map(|_| Object::Other)?, // EXT4
            0x8d => text(counted::<8>(stream)?),                 // BINUNICODE8
            b'U' | 0x8c => text(counted::<1>(stream)?),          // SHORT_BINSTRING, SHORT_BINUNICODE
            b'T' | b'X' => text(counted::<4>(stream)?),          // BINSTRING, BINUNICODE
            b'}' => Object::Dict(Vec::new()),
            b')' | b']' | 0x8f => Object::Sequence(Vec::new()), // EMPTY_TUPLE, EMPTY_LIST, EMPTY_SET
            0x85..=0x87 => Object::Sequence(self.take(usize::from(opcode - 0x84))?), // TUPLE1 to TUPLE3
            b't' | 0x91 => Object::Sequence(self.take_marked()?), // TUPLE, FROZENSET
            b'Q' => Object::Persistent(self.pop()?),            // BINPERSID
            b'c' => global(&line(stream)?, &line(stream)?),     // GLOBAL
            0x93 => {
                // STACK_GLOBAL
                let (name, module) = (self.pop()?, self.pop()?);
                match (&self.objects[module], &self.objects[name]) {
                    (Object::Text(module), Object::Text(name)) => global(module, name),
                    _ => return Err(MALFORMED.into()),
                }
            }
            b'R' | 0x81 => return self.call(), // REDUCE, NEWOBJ
            0x92 => return self.pop().and_then(|_keywords| self.call()), // NEWOBJ_EX
            // OBJ, for Python 2's old-style classes.
            b'o' => {
                Object::Call { function: *self.take_marked()?.first().ok_or(MALFORMED)?, arguments: NONE, state: NONE }
            }
            _ => return self.rearrange(opcode, stream),
        };
        self.push(object);
        Ok(())
    }

    fn push(&mut self, object: Object) {
        self.stack.push(self.objects.len());
        self.objects.push(object);
    }

    /// The opcodes that make no object.
    fn rearrange(&mut self, opcode: u8, stream: &mut Stream<impl Read>) -> Parsed<()> {
        match opcode {
            0x80 => unsigned::<1>(stream).map(drop)?, // PROTO
            0x95 => unsigned::<8>(stream).map(drop)?, // FRAME
            b'(' => self.marks.push(self.stack.len()),
            b'0' => self.pop().map(drop)?,         // POP
            b'1' => self.take_marked().map(drop)?, // POP_MARK
            b'b' => {
                // BUILD. A dict's attributes, such as a state dict's `_metadata`, are of no use.
                let new = self.pop()?;
                if let Object::Call { state, .. } = self.top()? {
                    *state = new;
                }
            }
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
                match (self.top()?, opcode) {
                    (top @ Object::Call { .. }, b's' | b'u') if new.len() % 2 == 0 => *top = Object::Dict(new),
                    (top @ Object::Call { .. }, b'a' | b'e') => *top = Object::Sequence(new),
                    (Object::Dict(items), b's' | b'u') if new.len() % 2 == 0 => items.extend(new),
                    (Object::Sequence(items), b'a' | b'e' | 0x90) => items.extend(new),
                    _ => return Err(MALFORMED.into()),
                }
            }
            b'd' | b'l' | b'p' | b'V' => {
                refuse!("it is corrupt, or in pickle protocol 0, which `torch.load` cannot read either")
            }
            _ => refuse!("it is corrupt, or not a state dict: its pickle has the opcode {opcode:#04x}"),
        }
        Ok(())
    }

    /// A call that only makes a container of what it is given stands for that container.
    fn call(&mut self) -> Parsed<()> {
        let (arguments, function) = (self.pop()?, self.pop()?);
        let name = |id: Id| if let Object::Global(name) = &self.objects[id] { name.as_str() } else { "" };
        let given = if let Object::Sequence(given) = &self.objects[arguments] { &given[..] } else { &[] };
        match (name(function), given) {
            ("collections.OrderedDict", []) => self.push(Object::Dict(Vec::new())),
            ("collections.OrderedDict", &[pairs]) => self.dict_of(pairs).map(|dict| self.push(dict))?,
            ("torch.Size" | "__builtin__.set" | "builtins.set", &[items]) => self.stack.push(items),
            // Protocol 1 makes a subclass of dict or list in this way.
            ("copy_reg._reconstructor", &[_class, base, items])
                if matches!(name(base), "__builtin__.dict" | "__builtin__.list") =>
            {
                self.stack.push(items);
            }
            _ => self.push(Object::Call { function, arguments, state: NONE }),
        }
        Ok(())
    }

    /// Python 2 gives an `OrderedDict` its items as a list of pairs. They are moved, so that one list cannot fill many.
    fn dict_of(&mut self, list: Id) -> Parsed<Object> {
        let Object::Sequence(pairs) = &mut self.objects[list] else { return Err(MALFORMED.into()) };
        let pairs = std::mem::take(pairs).into_iter().map(|id| match &self.objects[id] {
            Object::Sequence(pair) if pair.len() == 2 => Ok([pair[0], pair[1]]),
            _ => Err(MALFORMED),
        });
        Ok(Object::Dict(pairs.collect::<Result<Vec<_>, _>>()?.concat()))
    }

    fn top(&mut self) -> Parsed<&mut Object> {
        Ok(&mut self.objects[*self.stack.last().ok_or(MALFORMED)?])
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
