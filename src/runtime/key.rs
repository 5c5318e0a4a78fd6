//! What a plan is cached under.

use super::reused::{Reused, Spare};
use rustc_hash::FxBuildHasher;
use std::hash::{BuildHasher, Hash, Hasher};

/// It is long, so it is hashed once.
pub(super) struct Key {
    hash: u64,
    words: Reused<u64>,
}

thread_local! {
    static WORDS: Spare<u64> = const { Spare::new(Vec::new()) };
}

impl PartialEq for Key {
    fn eq(&self, other: &Key) -> bool {
        self.hash == other.hash && *self.words == *other.words
    }
}

impl Eq for Key {}

impl Key {
    pub fn new(Words(words): Words) -> Key {
        Key { hash: FxBuildHasher.hash_one(bytemuck::cast_slice::<u64, u8>(&words)), words }
    }

    pub fn hash(&self) -> u64 {
        self.hash
    }

    /// Gives back its spare room, and says how many bytes it still holds.
    pub fn shrink(&mut self) -> usize {
        self.words.shrink_to_fit();
        size_of_val(&self.words[..])
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

/// Keeps all that is hashed, so that equal keys mean equal graphs.
pub(super) struct Words(pub Reused<u64>);

impl Words {
    pub fn with_room(room: usize) -> Words {
        Words(Reused::new(&WORDS, room))
    }

    /// Its length must follow from what was written before.
    #[inline]
    pub fn write_list<T: Copy>(&mut self, list: &[T], word: impl Fn(T) -> u64) {
        match *list {
            [] => {}
            [a] => self.0.push(word(a)),
            [a, b] => self.0.extend_from_slice(&[a, b].map(word)),
            [a, b, c, d] => self.0.extend_from_slice(&[a, b, c, d].map(word)),
            _ => self.0.extend(list.iter().copied().map(word)),
        }
    }
}

impl Hasher for Words {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            let mut word = [0; 8];
            word[..chunk.len()].copy_from_slice(chunk);
            self.0.push(u64::from_le_bytes(word));
        }
    }

    #[inline]
    fn write_u8(&mut self, word: u8) {
        self.0.push(word.into());
    }

    #[inline]
    fn write_u32(&mut self, word: u32) {
        self.0.push(word.into());
    }

    #[inline]
    fn write_u64(&mut self, word: u64) {
        self.0.push(word);
    }

    #[inline]
    fn write_usize(&mut self, word: usize) {
        self.0.push(word as u64);
    }

    fn finish(&self) -> u64 {
        self.0.len() as u64
    }
}
