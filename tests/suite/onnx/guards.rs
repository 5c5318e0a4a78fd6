//! Files that are cut, cyclic, nested or lying, read with little memory.

use super::{forge::*, importing::doubling};
use crate::files::limited::*;
use oxyfuse::{onnx::Model, prelude::*};
use std::{
    fs,
    os::unix::fs::symlink,
    path::Path,
    time::{Duration, Instant},
};

fn capped(body: impl FnOnce(&Path)) {
    limited(
        LITTLE_MEMORY,
        |_| (),
        |folder| {
            let start = Instant::now();
            body(folder);
            assert!(start.elapsed() < Duration::from_secs(20), "it took {:?}", start.elapsed());
        },
    );
}

fn load_bytes(path: &Path, bytes: &[u8]) -> Result<Model> {
    fs::write(path, bytes).unwrap();
    Model::load(path)
}

fn holding(weight: Message) -> Message {
    model(graph("", "y = Neg w", "y").all(5, [weight]))
}

/// Two floats.
fn external(entries: &[[&str; 2]]) -> Message {
    let entries = entries.iter().map(|[key, value]| Message::default().words(1, key).words(2, value));
    holding(described("w", FLOAT, &[2]).int(14, 1).all(13, entries))
}

#[test]
fn a_cut_file_is_an_error() {
    capped(|folder| {
        let (whole, path) = (doubling().bytes(), folder.join("a.onnx"));
        (0..whole.len()).for_each(|len| assert_refused(load_bytes(&path, &whole[..len]), "a.onnx"));
        load_bytes(&path, &whole).unwrap();
        assert_refused(load_bytes(&path, b"version https://git-lfs.github.com/spec/v1"), "Git LFS pointer");
        assert_refused(Model::load(folder), folder.to_str().unwrap());
    });
}

#[test]
fn a_cycle_is_an_error() {
    capped(|_| {
        assert_refused(model(graph("x", "a = Add x y; y = Neg a", "y")).load(), "has a cycle");
        assert_refused(model(graph("x", "y = Neg x; y = Abs x", "y")).load(), "made twice");
        let each_other = [function("F", "a", "b = local.G a", "b"), function("G", "a", "b = local.F a", "b")];
        assert_refused(model(graph("x", "y = local.F x", "y")).all(25, each_other).load(), "calls itself");
    });
}

#[test]
fn deep_nesting_is_an_error() {
    capped(|folder| {
        // Graph, node, attribute, graph and so on. The headers are made from the inside out.
        let (mut headers, mut len) = (Vec::new(), 0);
        for tag in [6, 5, 1].repeat(100_000).into_iter().chain([7]) {
            let mut header = vec![tag << 3 | 2];
            varint(len, &mut header);
            len += header.len() as u64;
            headers.push(header);
        }
        headers.reverse();
        assert_refused(load_bytes(&folder.join("a.onnx"), &headers.concat()), "nested over 100 deep");

        let twice = |at| function(&format!("F{at}"), "a", &format!("b = local.F{0} a; c = local.F{0} b", at + 1), "c");
        let functions = (0..30).map(twice).chain([function("F30", "a", "c = Neg a", "c")]);
        assert_refused(model(graph("x", "y = local.F0 x", "y")).all(25, functions).load(), "functions expand");
    });
}

#[test]
fn a_lying_file_is_an_error() {
    capped(|folder| {
        assert_refused(holding(floats("w", &[1 << 20, 1 << 20], &[1.0])).load(), "but has 4 bytes");
        assert_refused(holding(floats("w", &[1 << 40, 1 << 40], &[])).load(), "impossible shape");
        assert_refused(holding(floats("w", &[-1], &[1.0])).load(), "impossible shape");
        assert_refused(holding(floats("w", &[1; 17], &[1.0])).load(), "more than 16 dimensions");
        let empty_nodes = Message::default().with(7, [Field::Bytes([1 << 3 | 2, 0].repeat(8 << 20))]);
        assert_refused(load_bytes(&folder.join("a.onnx"), &empty_nodes.bytes()), "empty messages");
    });
}

#[test]
fn a_run_that_asks_for_too_much_is_an_error() {
    capped(|_| {
        let run = |graph: Message| {
            let outputs = model(graph).load()?.run(&named([("x", &Tensor::ones([2]))]))?;
            outputs["y"].try_to_data::<f32>()
        };
        let filled = |size| graph("x", "y = ConstantOfShape s", "y").all(5, [integers("s", &[2], &[size, size])]);
        assert_refused(run(filled(1 << 40)), "too large");
        assert_refused(run(filled(1 << 17)), "out of memory");
        for nodes in ["w = Identity v", "w = Sin v"] {
            let endless = node("y = Loop most yes x").all(5, [subgraph("body", graph("step on v", nodes, "on w"))]);
            let main = graph("x", "yes = Cast most to=9", "y").all(1, [endless]);
            assert_refused(run(main.all(5, [integers("most", &[], &[i64::MAX])])), "past the limit");
        }
    });
}

#[test]
fn external_data_stays_within_the_folder() {
    capped(|root| {
        let (folder, secret) = (root.join("model"), root.join("secret"));
        fs::create_dir(&folder).unwrap();
        [&secret, &folder.join("data")].into_iter().for_each(|path| fs::write(path, [0; 12]).unwrap());
        symlink(&secret, folder.join("link")).unwrap();
        symlink(root, folder.join("up")).unwrap();
        let load = |entries: &[[&str; 2]]| load_bytes(&folder.join("a.onnx"), &external(entries).bytes());
        for location in ["../secret", secret.to_str().unwrap(), "link", "up/secret", "up/../model/data"] {
            assert_refused(load(&[["location", location]]), "outside the model's folder");
        }
        load(&[["location", "data"], ["offset", "4"]]).unwrap();
        assert_refused(load(&[["location", "data"], ["offset", "5"]]), "which has 12");
        assert_refused(load(&[["location", "data"], ["offset", "-1"]]), "has the offset \"-1\"");
        assert_refused(load(&[["location", "data"], ["length", "12"]]), "but has 12 bytes");
        assert_refused(load(&[["location", "."]]), "not a file");
        assert_refused(load(&[["location", "gone"]]), "is in \"gone\"");
    });
}

#[test]
fn a_folder_of_the_hubs_cache_loads() {
    let cache = tempfile::tempdir().unwrap();
    let [blobs, folder] = ["blobs", "snapshots/abc/onnx"].map(|part| cache.path().join("models--a--b").join(part));
    let data = [1f32, 2.0].map(f32::to_le_bytes).concat();
    [&blobs, &folder].into_iter().for_each(|path| fs::create_dir_all(path).unwrap());
    for (name, blob, bytes) in [("a.onnx", "1", external(&[["location", "a.data"]]).bytes()), ("a.data", "2", data)] {
        fs::write(blobs.join(blob), bytes).unwrap();
        symlink(Path::new("../../../blobs").join(blob), folder.join(name)).unwrap();
    }
    let outputs = Model::load(folder.join("a.onnx")).unwrap().run(&named([])).unwrap();
    assert_eq!(outputs["y"].to_vec(), [-1.0, -2.0]);
}
