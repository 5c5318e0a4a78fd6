//! The WGSL functions that kernels call. A kernel gets only those that it needs, as each costs time to compile and
//! some need features that an adapter may lack.

use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::LazyLock;

/// Each function and constant, by name.
static ITEMS: LazyLock<FxHashMap<String, String>> = LazyLock::new(|| {
    let real = include_str!("../../../kernels-wgsl/real.wgsl");
    let files = [
        include_str!("../../../kernels-wgsl/integers.wgsl"),
        include_str!("../../../kernels-wgsl/f32.wgsl"),
        include_str!("../../../kernels-wgsl/f64.wgsl"),
        &real.replace("real", "f32"),
        &real.replace("real", "f64"),
    ];
    let mut items: Vec<(String, String)> = Vec::new();
    for line in files.into_iter().flat_map(code) {
        let declaration = line.strip_prefix("fn ").or(line.strip_prefix("const "));
        items.extend(declaration.and_then(|rest| words(rest).next()).map(|name| (name.to_owned(), String::new())));
        if let Some((_, text)) = items.last_mut() {
            text.extend([line, "\n"]);
        }
    }
    items.into_iter().collect()
});

fn code(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter(|line| !line.trim_start().starts_with("//"))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// A whole module: the source, and all of the library that it needs.
pub(super) fn link(source: &str) -> String {
    let (mut unread, mut seen, mut module) = (vec![source], FxHashSet::default(), String::new());
    while let Some(text) = unread.pop() {
        module.extend([text, "\n"]);
        let new = code(text).flat_map(words).filter(|&word| seen.insert(word));
        unread.extend(new.filter_map(|word| ITEMS.get(word)).map(String::as_str));
    }
    if seen.contains("f64") { format!("enable wgpu_f64;\n{module}") } else { module }
}
