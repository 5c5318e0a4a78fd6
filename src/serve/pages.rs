//! Which pages are in use, and which hold a prefix that another sequence can share.
//!
//! Only full pages are shared, and nothing writes to those, so none is ever copied.

use crate::generate::{PAGE, SPARE_PAGE};
use lru::LruCache;
use std::collections::HashMap;

/// The serial number of the page before, or zero, and the page's own tokens. So it stands for a whole prefix, exactly.
type Key = (u64, [u32; PAGE]);

#[derive(Clone, Default)]
struct Page {
    users: usize,
    /// Once it can be shared: its key, and a serial number that no other content will ever have.
    published: Option<(Key, u64)>,
}

pub(super) struct Pages {
    pages: Vec<Page>,
    /// With the standard hasher, as clients choose the keys.
    index: HashMap<Key, u32>,
    blank: Vec<u32>,
    /// Those that are published and have no user.
    idle: LruCache<u32, ()>,
    serial: u64,
}

/// One sequence's pages, in order.
#[derive(Default)]
pub(super) struct Table {
    pub pages: Vec<u32>,
    /// How many of them are.
    published: usize,
}

impl Pages {
    /// So many, after the spare one.
    pub fn new(count: usize) -> Pages {
        let (pages, blank) = (vec![Page::default(); count + 1], (SPARE_PAGE + 1..=count as u32).rev().collect());
        Pages { pages, index: HashMap::new(), blank, idle: LruCache::unbounded(), serial: 0 }
    }

    pub fn count(&self) -> usize {
        self.pages.len() - 1
    }

    pub fn free(&self) -> usize {
        self.blank.len() + self.idle.len()
    }

    /// The pages that already hold the start of these tokens.
    pub fn share(&mut self, tokens: &[u32]) -> Table {
        let mut table = Table::default();
        while let Some(&page) = self.next_key(&table, tokens).and_then(|key| self.index.get(&key)) {
            self.hold(page);
            table.pages.push(page);
            table.published += 1;
        }
        table
    }

    /// Makes room for so many tokens in all, if that leaves `reserve` pages free.
    pub fn grow(&mut self, table: &mut Table, tokens: usize, reserve: usize) -> bool {
        let needed = tokens.div_ceil(PAGE).saturating_sub(table.pages.len());
        let fits = needed + reserve <= self.free();
        for _ in (0..needed).filter(|_| fits) {
            let page = self.blank.pop().or_else(|| Some(self.idle.pop_lru()?.0)).expect("enough are free");
            if let Some((key, _)) = self.pages[page as usize].published.take() {
                self.index.remove(&key);
            }
            self.hold(page);
            table.pages.push(page);
        }
        fits
    }

    /// Lets others share the pages that these tokens fill. One that repeats a published page gives way to it.
    pub fn publish(&mut self, table: &mut Table, tokens: &[u32]) {
        while let Some(key) = self.next_key(table, tokens) {
            let own = &mut table.pages[table.published];
            if let Some(&known) = self.index.get(&key) {
                self.hold(known);
                self.let_go(std::mem::replace(own, known));
            } else {
                self.serial += 1;
                self.pages[*own as usize].published = Some((key, self.serial));
                self.index.insert(key, *own);
            }
            table.published += 1;
        }
    }

    /// The last page first, so that a prefix is evicted from its end.
    pub fn release(&mut self, table: Table) {
        table.pages.into_iter().rev().for_each(|page| self.let_go(page));
    }

    /// That of the first page that is not published, if the tokens fill it.
    fn next_key(&self, table: &Table, tokens: &[u32]) -> Option<Key> {
        let before = table.pages[..table.published].last().and_then(|&page| self.pages[page as usize].published);
        Some((before.map_or(0, |(_, serial)| serial), *tokens.get(table.published * PAGE..)?.first_chunk()?))
    }

    fn hold(&mut self, page: u32) {
        self.pages[page as usize].users += 1;
        self.idle.pop(&page);
    }

    fn let_go(&mut self, page: u32) {
        let own = &mut self.pages[page as usize];
        own.users -= 1;
        match (own.users, own.published) {
            (0, Some(_)) => _ = self.idle.put(page, ()),
            (0, None) => self.blank.push(page),
            _ => {}
        }
    }
}
