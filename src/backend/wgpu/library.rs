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
        items.extend(declared(line).map(|name| (name.to_owned(), String::new())));
        if let Some((_, text)) = items.last_mut() {
            text.extend([line, "\n"]);
        }
    }
    items.into_iter().collect()
});

/// What a module must start with if it has each word. naga takes any branch on a variable for one that parts a subgroup.
const DIRECTIVES: [(&str, &str); 3] = [
    ("f64", "enable wgpu_f64;\n"),
    ("f16", "enable f16;\n"),
    ("coopMultiplyAdd", "enable wgpu_cooperative_matrix;\ndiagnostic(off, derivative_uniformity);\n"),
];

fn declared(line: &str) -> Option<&str> {
    words(line.strip_prefix("fn ").or(line.strip_prefix("const "))?).next()
}

fn code(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter(|line| !line.trim_start().starts_with("//"))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// A whole module: the source, and all of the library that it needs and does not declare itself.
pub(super) fn link(source: &str) -> String {
    let mut seen: FxHashSet<&str> = code(source).filter_map(declared).collect();
    let (mut unread, mut module) = (vec![source], String::new());
    while let Some(text) = unread.pop() {
        module.extend([text, "\n"]);
        let new = code(text).flat_map(words).filter(|&word| seen.insert(word));
        unread.extend(new.filter_map(|word| ITEMS.get(word)).map(String::as_str));
    }
    let directives = DIRECTIVES.iter().filter(|(word, _)| seen.contains(word));
    directives.map(|(_, directive)| *directive).chain([&*module]).collect()
}
