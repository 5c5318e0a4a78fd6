//! The direction of imports.

mod imports;

use imports::{Import, Segments, Sources};
use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

/// Each imports only from those before it, and from those in its own row.
const LAYERS: &[&[&str]] = &[
    &["device", "dtype", "error", "fp8", "layout", "memory", "origin", "shield"],
    &["ir"],
    &["target"],
    &["graph"],
    &["compiler"],
    &["backend"],
    &["runtime"],
    &["tensor"],
    &["distributions"],
    &["nn"],
    &["optim"],
    &["io"],
    &["onnx"],
    &["lora"],
    &["distributed"],
    &["data"],
    &["vision"],
    &["train"],
    &["generate"],
    &["serve"],
    &["chat"],
    &["models"],
    &["hub"],
    &["testing"],
];

/// Likewise.
const COMPILER_PARTS: &[&[&str]] = &[
    &["choices", "rivals", "tiling"],
    &["outputs"],
    &["chunks"],
    &["legalize"],
    &["fuse"],
    &["memory"],
    &["generalize"],
    &["schedule"],
];

fn rank(order: &[&[&str]], name: &str) -> usize {
    order.iter().position(|row| row.contains(&name)).unwrap_or_else(|| panic!("give `{name}` its place in the order"))
}

fn broken_rule(import: &Import) -> Option<&'static str> {
    let [from, to] = [&import.from, &import.to].map(|module| module.iter().map(String::as_str).collect::<Vec<_>>());
    match (&from[..], &to[..]) {
        ([from, ..], _) if import.through_root && rank(LAYERS, from) <= rank(LAYERS, "tensor") => {
            Some("it goes through the crate root")
        }
        ([from, ..], [to, ..]) if rank(LAYERS, to) > rank(LAYERS, from) => Some("that layer is a later one"),
        (["backend", ..], ["graph" | "compiler", ..]) => Some("a back end knows only the IRs and the target"),
        (["compiler", from, ..], ["compiler", to, ..]) if rank(COMPILER_PARTS, to) > rank(COMPILER_PARTS, from) => {
            Some("that part runs later")
        }
        _ => None,
    }
}

fn broken_rules(imports: &[Import]) -> BTreeSet<String> {
    let describe =
        |import: &Import| Some(format!("{} names {}: {}", import.from.join("/"), import.path, broken_rule(import)?));
    imports.iter().filter_map(describe).collect()
}

/// A file may name what the `mod.rs` of a folder that it is in defines.
fn cycles(imports: &[Import]) -> Vec<String> {
    type Edges<'a> = BTreeMap<&'a Segments, BTreeMap<&'a Segments, &'a Import>>;

    /// Takes each edge once, depth first.
    fn walk<'a>(at: &Segments, edges: &mut Edges<'a>, trail: &mut Vec<&'a Import>, found: &mut Vec<String>) {
        for import in edges.remove(at).unwrap_or_default().into_values() {
            trail.push(import);
            match trail.iter().position(|earlier| earlier.from == import.to) {
                Some(start) => {
                    let links =
                        trail[start..].iter().map(|link| format!("{} names {}", link.from.join("/"), link.path));
                    found.push(links.collect::<Vec<_>>().join(", and "));
                }
                None => walk(&import.to, edges, trail, found),
            }
            trail.pop();
        }
    }

    let (mut edges, mut found) = (Edges::new(), Vec::new());
    for import in imports.iter().filter(|import| !import.from.starts_with(&import.to)) {
        edges.entry(&import.from).or_default().entry(&import.to).or_insert(import);
    }
    while let Some(&start) = edges.keys().next() {
        walk(start, &mut edges, &mut Vec::new(), &mut found);
    }
    found
}

fn imports_of_the_crate() -> Vec<Import> {
    let mut sources = Sources::default();
    sources.read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), Vec::new());
    let imports = sources.imports();
    assert!(imports.len() > 1000, "only {} imports were found", imports.len());
    imports
}

#[test]
fn imports_follow_the_layers() {
    let broken = Vec::from_iter(broken_rules(&imports_of_the_crate()));
    assert!(broken.is_empty(), "{}", broken.join("\n"));
}

#[test]
fn no_files_import_each_other() {
    let cycles = cycles(&imports_of_the_crate());
    assert!(cycles.is_empty(), "{}", cycles.join("\n"));
}

#[test]
fn a_wrong_import_is_found_however_it_is_spelt() {
    let mut sources = Sources::default();
    for (module, text) in [
        ("", "pub mod prelude { pub use crate::{dtype::DType, graph::*}; }"),
        ("dtype", "pub enum DType {} mod tests { use crate::graph::Node; }"),
        ("ir", "use crate::DType; fn f() { assert!(crate::graph::Node::new()); }"),
        ("graph", "pub use {node::Node, op::Op as Primitive}; pub struct Shared;"),
        ("graph/node", "use super::{Primitive, Shared}; pub struct Node;"),
        ("graph/op", "use crate::graph; pub struct Op(graph::Node);"),
        ("compiler", ""),
        ("compiler/fuse", "mod inner { use super::super::memory::*; }"),
        ("compiler/memory", "// crate::backend::Backend"),
        ("backend", "use crate::compiler::{self};"),
    ] {
        sources.add(module.split_terminator('/').map(String::from).collect(), text);
    }
    let expected = [
        "backend names crate::compiler: a back end knows only the IRs and the target",
        "compiler/fuse names self::super::memory: that part runs later",
        "ir names crate::DType: it goes through the crate root",
        "ir names crate::graph::Node::new: that layer is a later one",
    ];
    assert_eq!(Vec::from_iter(broken_rules(&sources.imports())), expected);
    assert_eq!(cycles(&sources.imports()), ["graph/node names super::Primitive, and graph/op names graph::Node"]);
}
