//! Small files that ask for a great deal, read with little memory.

use super::{forge::*, limited::*};
use oxyfuse::{models::Gpt2, prelude::*};
use serde_json::{Value, json};
use std::{
    fs::{self, File},
    io::Write,
    path::Path,
};

const MIB: usize = 1 << 20;

fn capped(body: impl FnOnce(&Path)) {
    limited(LITTLE_MEMORY, |_| (), body);
}

#[track_caller]
fn assert_blames<T>(outcome: Result<T>, path: &Path, cause: &str) {
    let message = outcome.map(drop).expect_err(cause).to_string();
    let is_apt = message.starts_with(path.to_str().unwrap()) && message.contains(cause);
    assert!(is_apt && message.len() < 2000, "{message:.2000}");
}

#[track_caller]
fn assert_refused(path: &Path, bytes: &[u8], cause: &str) {
    fs::write(path, bytes).unwrap();
    assert_blames(load_tensors(path), path, cause);
}

/// One deflated entry: `head` and then mebibytes of zeros, of which only one has to be compressed.
fn zip_bomb(name: &str, head: &[u8], mebibytes: usize) -> Vec<u8> {
    let deflated = |bytes: &[u8]| {
        let (mut encoder, mut crc) =
            (flate2::write::DeflateEncoder::new(vec![], Default::default()), flate2::Crc::new());
        encoder.write_all(bytes).and_then(|()| encoder.flush()).unwrap();
        crc.update(bytes);
        (encoder.get_ref().clone(), crc)
    };
    let ((start, mut crc), (zeros, crc_of_zeros)) = (deflated(head), deflated(&vec![0; MIB]));
    (0..mebibytes).for_each(|_| crc.combine(&crc_of_zeros));
    let whole = [start, zeros.repeat(mebibytes), vec![3, 0]].concat();
    // It goes in as stored, and then both of its headers are corrected.
    let mut archive = archive(&[(name, &whole)], zip::CompressionMethod::Stored);
    let directory = archive.windows(4).rposition(|window| window == b"PK\x01\x02").unwrap();
    for method in [8, directory + 10] {
        archive[method] = 8;
        archive[method + 6..][..4].copy_from_slice(&crc.sum().to_le_bytes());
        archive[method + 14..][..4].copy_from_slice(&crc.amount().to_le_bytes());
    }
    archive
}

fn gzip_bomb(head: &[u8], mebibytes: usize) -> Vec<u8> {
    [gzip(head), gzip(&vec![0; MIB]).repeat(mebibytes)].concat()
}

#[test]
fn a_zip_bomb_is_an_error() {
    capped(|folder| {
        // The first cannot be inflated. The others can, but cannot then be copied.
        for (descr, size, mebibytes) in [("'|u1'", 1, 1000), ("'<i8'", 8, 250), ("'<f4'", 4, 250)] {
            let head = npy(descr, &format!("({},)", mebibytes * MIB / size), &[]);
            assert_refused(&folder.join("a.npz"), &zip_bomb("a.npy", &head, mebibytes), "a.npy: out of memory");
        }
        let behind = zip_bomb("a.npy", &npy("'|u1'", "(1,)", &[]), 1000);
        assert_refused(&folder.join("a.npz"), &behind, "more data than its header describes");
        assert_refused(&folder.join("a.pt"), &zip_bomb("x/data.pkl", b"\x80\x02", 1000), "out of proportion");
    });
}

#[test]
fn a_gzip_bomb_is_an_error() {
    capped(|folder| {
        let [images, labels] = ["images", "labels"].map(|name| folder.join(name));
        fs::write(&images, gzip_bomb(&idx(8, &[250, 1024, 1024], &[]), 250)).unwrap();
        assert_blames(read_idx(&images), &images, "out of memory");
        // Each label is a byte in the file, and eight in the dataset.
        fs::write(&images, idx(8, &[64 << 20, 0, 0], &[])).unwrap();
        fs::write(&labels, gzip_bomb(&idx(8, &[64 << 20], &[]), 64)).unwrap();
        assert_blames(Mnist::open(&images, &labels), &labels, "out of memory");
    });
}

#[test]
fn a_pickle_that_grows_is_an_error_however_large_its_file() {
    capped(|folder| {
        let path = folder.join("a.pt");
        // Objects, entries of the memo, and marks.
        for opcode in [b'N', 0x94, b'('] {
            assert_refused(&path, &[&b"\x80\x02N"[..], &vec![opcode; 20 * MIB]].concat(), "its pickle is too large");
        }
        let legacy = |contents: &[u8]| [b"\x80\x02G\0\0\0\0\0\0\0\0.N.N.", contents, b"]."].concat();
        let view = pickled_view(1, 0, &[1], &[1]);
        let doubling = [&view[..view.len() - 1], &b"q\x00h\x00\x86".repeat(30), b"."].concat();
        for (contents, cause) in [(&doubling[..], "beyond all reason"), (b"X\0\0\0\x1f", "its pickle is too large")] {
            fs::write(&path, legacy(contents)).unwrap();
            File::options().write(true).open(&path).unwrap().set_len(1 << 30).unwrap();
            assert_blames(load_tensors(&path), &path, cause);
        }
        let deep = [b")", &vec![0x85; MIB / 2][..], b"."].concat();
        assert_refused(&path, &legacy(&deep), "nests deeper than 32 levels");
    });
}

#[test]
fn a_vast_view_is_no_checkpoint_and_fits_no_model() {
    capped(|folder| {
        let (scalar, vast) = (pickled_view(1, 0, &[], &[]), pickled_view(1, 0, &[1 << 40], &[0]));
        let entries = [("checkpoint.step", &scalar), ("checkpoint.random_state", &scalar), ("model.weight", &vast)];
        let entries = entries.map(|(key, view)| {
            let call = &view[..view.len() - 1];
            let at = call.windows(5).position(|window| window == b"Float").unwrap();
            [&[b'U', key.len() as u8], key.as_bytes(), &call[..at], b"Long", &call[at + 5..]].concat()
        });
        let (path, pickle) = (folder.join("a.pt"), [b"}(", &entries.concat()[..], b"u."].concat());
        fs::write(&path, zipped(&[("x/data.pkl", &pickle), ("x/data/0", &[0; 8])])).unwrap();
        assert!(load(&Linear::new(1, 1), &path).unwrap_err().to_string().contains("weight is [1099511627776]"));
        assert_blames(Checkpoint::load(&path), &path, "not a checkpoint");
    });
}

/// The header of tensors of bytes that lie end to end.
fn header(count: u64, bytes: u64) -> Vec<u8> {
    let entry = |at: u64| {
        format!(r#""{at}":{{"dtype":"U8","shape":[{bytes}],"data_offsets":[{},{}]}}"#, at * bytes, (at + 1) * bytes)
    };
    format!("{{{}}}", (0..count).map(entry).collect::<Vec<_>>().join(",")).into_bytes()
}

#[test]
fn a_lying_safetensors_header_is_an_error() {
    capped(|folder| {
        let path = folder.join("a.safetensors");
        // The sum of these and the header's own length overflows.
        assert_refused(&path, &safetensors(&header(8, (1 << 61) - 1), &[]), "not a whole safetensors file");
        assert_refused(&path, &safetensors(&header(1, 1 << 42), &[0; 8]), "4398046511104 bytes of data, but 8 follow");
        assert_refused(&path, &[&u64::MAX.to_le_bytes()[..], b"{}"].concat(), "not a whole safetensors file");
        assert_refused(&path, &safetensors(&br#"{"a":"#.repeat(100_000), &[]), "recursion limit");
        let zeros = [br#"{"a":["#, &b"0,".repeat(10 * MIB)[..]].concat();
        assert_refused(&path, &safetensors(&zeros, &[]), "its header is too large: out of memory");
        let ranks = json!({"a": {"dtype": "U8", "shape": vec![1; 10_000], "data_offsets": [0, 1]}});
        assert_refused(&path, &safetensors(ranks.to_string().as_bytes(), &[0]), "10000 dimensions");

        let head = safetensors(&header(1, 250 << 20), &[]);
        fs::write(&path, &head).unwrap();
        File::options().write(true).open(&path).unwrap().set_len(head.len() as u64 + (250 << 20)).unwrap();
        assert_blames(load_tensors(&path), &path, "out of memory");
    });
}

#[test]
fn a_vast_config_or_index_is_an_error() {
    capped(|folder| {
        let [config, weights, index] =
            ["config.json", "model.safetensors", "model.safetensors.index.json"].map(|name| folder.join(name));
        let with = |key: &str, value: Value| {
            fs::write(&config, json!({"model_type": "gpt2", key: value}).to_string()).unwrap();
            Gpt2::from_pretrained(folder)
        };
        assert_blames(with("n_layer", json!(1_000_000_000)), &config, "n_layer is 1000000000");
        assert_blames(with("n_layer", json!(vec![1; 10_000])), &config, "but it must be a whole number");
        fs::write(&weights, safetensors(&header(50_000, 0), &[])).unwrap();
        assert_blames(with("n_layer", json!(50_000)), &weights, "too few for 50000 layers");

        fs::remove_file(&weights).unwrap();
        File::create(&index).unwrap().set_len(1 << 32).unwrap();
        assert_blames(with("n_layer", json!(1)), &index, "larger than 4 MiB");
        for (text, cause) in [(r#"{"a":"#.repeat(100_000), "recursion limit"), ("[0,".repeat(10 * MIB), "larger than")]
        {
            fs::write(&config, text).unwrap();
            assert_blames(Gpt2::from_pretrained(folder), &config, cause);
        }
    });
}

#[test]
fn a_file_that_is_larger_than_memory_is_saved() {
    capped(|_| {
        let part = Tensor::ones([4 * MIB]);
        save_tensors(&(0..40).map(|at| (at.to_string(), part.clone())).collect(), "/dev/null").unwrap();
    });
}
