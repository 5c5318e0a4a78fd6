//! PyTorch's, NumPy's and MNIST's files, whole and broken.

use crate::{files::forge::*, support::*};
use oxyfuse::prelude::*;
use std::{fs, path::PathBuf};

fn fixture(name: &str) -> PathBuf {
    PathBuf::from("tests/fixtures/files").join(name)
}

fn block() -> Tensor {
    Tensor::arange(0.0, 24.0, 1.0).reshape([2, 3, 4])
}

/// Has `read` take these bytes from a file of this name, on a path that is not ASCII. An error must name the file.
fn reading<T>(name: &str, bytes: &[u8], read: fn(PathBuf) -> Result<T>) -> Result<T, String> {
    let folder = tempfile::Builder::new().prefix("données 数据 ").tempdir().unwrap();
    let path = folder.path().join(name);
    fs::write(&path, bytes).unwrap();
    read(path.clone()).map_err(|error| error.to_string().strip_prefix(path.to_str().unwrap()).unwrap().to_owned())
}

#[track_caller]
fn assert_refused(name: &str, bytes: &[u8], cause: &str) {
    let message = reading(name, bytes, load_tensors).map(drop).unwrap_err();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn pytorch_views_keep_their_strides_in_both_formats() {
    for name in ["views.pt", "views-legacy.pth"] {
        let state = load_tensors(fixture(name)).unwrap();
        let expected = [
            ("whole", block()),
            ("transposed", Tensor::from_vec(vec![0.0, 3.0, 1.0, 4.0, 2.0, 5.0], [3, 2])),
            ("permuted", block().permute((2, 0, 1))),
            ("sliced", Tensor::arange(13.0, 24.0, 2.0).reshape([3, 2])),
            ("expanded", block().slice((0, 1)).expand([2, 4])),
            ("windows", Tensor::from_vec(vec![0.0, 1.0, 2.0, 1.0, 2.0, 3.0, 2.0, 3.0, 4.0], [3, 3])),
            ("scalar", Tensor::scalar(17.0)),
            ("empty", Tensor::zeros([2, 0, 4])),
            ("nested.list.1", Tensor::arange(0, 2, 1)),
            ("nested.7", Tensor::arange(0, 3, 1)),
        ];
        assert_eq!(state.len(), expected.len());
        expected.iter().for_each(|(name, expected)| assert_same(&state[*name].to(Device::best()), expected, 0.0));
    }
}

#[test]
fn every_dtype_loads() {
    for (name, count) in [("dtypes.bin", 13), ("dtypes.npz", 12)] {
        let state = load_tensors(fixture(name)).unwrap();
        assert_eq!(state.len(), count);
        for (name, value) in state {
            assert_eq!(value.dtype().to_string(), name.replace("uint", "u").replace("int", "i").replace("loat", ""));
            assert_close(&value, &[0.0, 1.0, if name == "bool" { 1.0 } else { 2.0 }], 0.0);
        }
    }
}

#[test]
fn numpy_arrays_load_in_any_order_of_elements_and_bytes() {
    for name in ["plain", "fortran-big-endian"] {
        assert_same(&load_tensors(fixture(&format!("{name}.npy"))).unwrap()[name], &block(), 0.0);
    }
    let state = load_tensors(fixture("shapes.npz")).unwrap();
    assert_same(&state["arr_0"], &Tensor::scalar(5), 0.0);
    assert_eq!(state["empty"].shape(), [0, 2]);
    let array = npy("'>i2'", "(2,)", &[1, 0, 0xff, 0xfe]);
    for (name, bytes) in [("größe.npy", array.clone()), ("a.npz", zipped(&[("größe.npy", &array)]))] {
        assert_eq!(reading(name, &bytes, load_tensors).unwrap()["größe"].to_data::<i16>(), [256, -2]);
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_an_error_and_no_changed_byte_is_a_panic() {
    for name in ["views.pt", "views-legacy.pth", "plain.npy", "shapes.npz"] {
        let whole = fs::read(fixture(name)).unwrap();
        for at in (0..whole.len()).step_by(1 + whole.len() / 1500) {
            assert!(reading(name, &whole[..at], load_tensors).is_err(), "{name} cut to {at} bytes");
            let mut changed = whole.clone();
            changed[at] ^= [0xff, 0x01, 0x40][at % 3];
            let loaded = reading(name, &changed, load_tensors).unwrap_or_default();
            assert!(loaded.len() <= 10, "{name} changed at {at}");
        }
    }
    assert_refused("model.pt", b"", "not a PyTorch file");
    assert_refused("array.npy", b"1,2,3\n4,5,6\n", "not a NumPy file");
    assert_refused("model.bin", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer");
}

#[test]
fn a_lying_array_is_refused_with_its_cause() {
    let huge = npy("'<f4'", "(1000000, 1000000)", &[0; 8]);
    assert_refused("a.npy", &huge, "should take 4000000000000 bytes");
    assert_refused("a.npz", &zipped(&[("a.npy", &huge)]), "a.npy: it is cut short");
    assert_refused("a.npy", &npy("'<f4'", "(4294967296, 4294967296)", &[]), "more than a tensor can be");
    assert_refused("a.npy", &npy("'<f4'", "(-1,)", &[]), "not a tuple of sizes");
    assert_refused("a.npy", &npy("'<f4'", "(1,)", &[0; 8]), "more data than its header describes");
    assert_refused("a.npy", &npy("'|O'", "(1,)", &[0; 8]), "pickled Python objects");
    assert_refused("a.npy", &npy("'<c8'", "(1,)", &[0; 8]), "<c8, which oxyfuse has no dtype for");
    assert_refused("a.npy", &npy("[('x', '<f4')]", "(1,)", &[0; 4]), "records");
    assert_refused("a.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "claims to be 4294967295 bytes");
    assert_refused("a.npz", &zipped(&[("notes.txt", b"text")]), "holds \"notes.txt\"");
}

/// A .pt of one vector of floats, whose storage holds two.
fn pt([stored, offset, size, stride]: [i64; 4]) -> Vec<u8> {
    let pickle = pickled_view(stored, offset, &[size], &[stride]);
    zipped(&[("x/data.pkl", &pickle), ("x/data/0", &[1f32.to_le_bytes(), 2f32.to_le_bytes()].concat())])
}

#[test]
fn a_pytorch_view_with_any_strides_has_the_elements_that_they_reach() {
    let mut rng = fastrand::Rng::with_seed(0);
    let storage: Vec<u8> = (0..100u8).flat_map(|at| f32::from(at).to_le_bytes()).collect();
    for _ in 0..300 {
        let (shape, strides): (Vec<i64>, Vec<i64>) = (0..rng.u8(..5)).map(|_| (rng.i64(1..4), rng.i64(0..10))).unzip();
        let offset = rng.i64(0..20);
        let reached = shape.iter().zip(&strides).fold(vec![offset], |starts, (&size, &stride)| {
            starts.iter().flat_map(|start| (0..size).map(move |at| start + at * stride)).collect()
        });
        let file = zipped(&[("x/data.pkl", &pickled_view(100, offset, &shape, &strides)), ("x/data/0", &storage)]);
        let view = &reading("a.pt", &file, load_tensors).unwrap()["a"];
        assert_eq!(view.to_data::<i64>(), reached, "{shape:?} by {strides:?} from {offset}");
    }
}

#[test]
fn a_lying_pytorch_file_is_refused_and_a_vast_view_costs_nothing() {
    assert_eq!(reading("lone.pt", &pt([2, 0, 2, 1]), load_tensors).unwrap()["lone"].to_vec(), [1.0, 2.0]);
    let vast = &reading("lone.pt", &pt([2, 1, 1 << 40, 0]), load_tensors).unwrap()["lone"];
    assert_eq!((vast.numel(), vast.slice(-1).item()), (1 << 40, 2.0));
    assert_refused("a.pt", &pt([1 << 40, 0, 2, 1]), "should take 4398046511104 bytes");
    assert_refused("a.pt", &pt([1, 0, 1, 1]), "more data than its header describes");
    for view in [[2, 1, 2, 1], [2, 0, 3, 1], [2, i64::MAX, 2, i64::MAX]] {
        assert_refused("a.pt", &pt(view), "passes the end of 2 elements");
    }
    assert_refused("a.pt", &pt([2, 1, 2, -1]), "described wrongly");

    let pickled = |pickle: &[u8]| zipped(&[("x/data.pkl", pickle)]);
    assert_refused("a.pt", &pickled(b"\x80\x02X\xff\xff\xff\xff."), "should take 4294967295 bytes");
    assert_refused("a.pt", &pickled(b"\x80\x02]q\x00h\x00a."), "holds no tensors");
    let doubling = [&b"\x80\x02)"[..], &b"q\x00h\x00\x86".repeat(30), b"."].concat();
    assert_refused("a.pt", &pickled(&doubling), "holds no tensors");
    assert_refused("a.pt", &pickled(&vec![b'N'; 1 << 20]), "out of proportion");
}

#[test]
fn idx_files_load_gzipped_or_not_and_bad_ones_are_refused() {
    let shorts = idx(0x0B, &[2], &[1, 0, 0xff, 0xfe]);
    for wrap in [<[u8]>::to_vec, gzip] {
        let whole = wrap(&shorts);
        assert_eq!(reading("a", &whole, read_idx).unwrap().to_data::<i16>(), [256, -2]);
        assert!((0..whole.len()).all(|len| reading("a", &whole[..len], read_idx).is_err()));
        let cause = |bytes: &[u8]| reading("a", &wrap(bytes), read_idx).unwrap_err();
        assert!(cause(&idx(8, &[60000, 28, 2800], &[0; 9])).contains("should take 4704000000 bytes"));
        assert!(cause(&idx(8, &[u32::MAX; 3], &[])).contains("more than a tensor can be"));
        assert!(cause(&idx(8, &[1], &[1, 2])).contains("more data than"));
        assert!(cause(b"<html>").contains("not an IDX file"));
    }
}

#[test]
fn mnist_pairs_scaled_images_with_labels() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: Vec<u8>| fs::write(folder.path().join(name), bytes).unwrap();
    write("train-images-idx3-ubyte.gz", gzip(&idx(8, &[3, 1, 2], &[0, 255, 51, 102, 153, 204])));
    write("train-labels-idx1-ubyte", idx(8, &[3], &[7, 8, 9]));
    let mnist = Mnist::train(folder.path()).unwrap();
    let ((images, labels), (image, label)) = (mnist.batch(&[2, 0]), mnist.get(1));
    assert_same(&images, &tensor(&[0.6, 0.8, 0.0, 1.0], [2, 1, 1, 2]), 1e-7);
    assert_eq!((labels.to_data::<i64>(), image.shape(), label.item()), (vec![9, 7], &[1, 1, 2][..], 8.0));

    assert!(Mnist::test(folder.path()).unwrap_err().to_string().contains("t10k-images-idx3-ubyte: there is no such"));
    write("train-labels-idx1-ubyte", idx(8, &[2], &[7, 8]));
    assert!(Mnist::train(folder.path()).unwrap_err().to_string().contains("not an integer for each of the 3 images"));
}

#[test]
fn a_partial_load_reports_each_key_and_a_strict_one_changes_nothing() {
    let model = Sequential::new().add(Linear::new(2, 2)).add(Linear::new(2, 1)).to(Device::best());
    let given = [("old.0.weight", [2, 2]), ("old.1.weight", [5, 2]), ("extra", [1, 1])];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("other.safetensors");
    save_tensors(&given.map(|(name, shape)| (name.to_owned(), Tensor::full(shape, 7.0))).into(), &path).unwrap();
    let (before, renamed) = (model.state_dict(), LoadOptions::new().rename("old.", ""));
    assert!(matches!(load_with(&model, &path, renamed.clone()), Err(Error::StateMismatch { .. })));
    assert_same(&model.state_dict()["0.weight"], &before["0.weight"], 0.0);

    let report = load_with(&model, &path, renamed.strict(false)).unwrap();
    assert_eq!(report.to_string(), "loaded 1 tensors; missing: 0.bias, 1.bias; unexpected: extra; misshapen: 1.weight");
    assert_close(&model.state_dict()["0.weight"], &[7.0; 4], 0.0);
    assert_same(&model.state_dict()["1.weight"], &before["1.weight"], 0.0);
    let colliding = LoadOptions::new().strict(false).rename("old.0", "0").rename("old.1", "0");
    assert!(load_with(&model, &path, colliding).unwrap_err().to_string().contains("renamed to 0.weight"));
}
