//! Files as people save them, with all that lies beside the weights. `scripts/ordinary_files.py` wrote the fixtures.

use super::forge::*;
use crate::support::*;
use oxyfuse::prelude::*;
use std::{
    fs,
    path::{Path, PathBuf},
};

const CHECKPOINTS: [&str; 3] = ["checkpoint_epoch_0010.pt", "protocol-1-legacy.pt", "protocol-5-no-crc.pt"];

fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures/ordinary").join(name)
}

fn network() -> Sequential {
    Sequential::new().add(Linear::new(3, 2)).add(BatchNorm1d::new(2)).to(Device::best())
}

#[track_caller]
fn assert_counts_up(model: &impl Module) {
    for value in model.state_dict().values() {
        assert_eq!(value.to_data::<u64>(), (0..value.numel() as u64).collect::<Vec<_>>());
    }
}

fn reading(name: &str, bytes: &[u8]) -> Result<StateDict> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    load_tensors(folder.path().join(name))
}

#[track_caller]
fn assert_says<T>(outcome: Result<T>, cause: &str) {
    let error = outcome.map(drop).expect_err(cause);
    assert!(matches!(error, Error::File { .. }) && error.to_string().contains(cause), "{error}");
}

#[test]
fn a_checkpoint_gives_its_tensors_whatever_lies_beside_them() {
    for name in CHECKPOINTS {
        let (model, options) = (network(), LoadOptions::new().rename("model.", "").strict(false));
        let report = load_with(&model, fixture(name), options).unwrap();
        assert_eq!((report.loaded.len(), report.unexpected.len()), (7, 11), "{name}: {report}");
        assert_counts_up(&model);
        let state = load_tensors(fixture(name)).unwrap();
        for key in ["noted", "parameter", "subclass", "defaultdict.a", "attributes.a", "deque.0"] {
            assert_close(&state[&format!("wrapped.{key}")], &[0.0, 1.0], 0.0);
        }
    }
}

#[test]
fn a_tensor_that_cannot_be_read_is_an_error_to_whoever_asks_for_it() {
    let causes = [
        ("complex", "is torch.ComplexFloat, which oxyfuse has no dtype for"),
        ("sparse", "is sparse"),
        ("quantised", "is quantised"),
        ("meta", "was on the meta device"),
    ];
    for name in CHECKPOINTS {
        let state = load_tensors(fixture(name)).unwrap();
        assert_eq!((state["unreadable.fp8"].dtype(), state["unreadable.fp8"].to_vec()), (DType::F8E4M3, vec![1.0; 6]));
        for (key, cause) in causes.map(|(key, cause)| (format!("unreadable.{key}"), cause)) {
            let cause = format!("{name}: {key} {cause}");
            assert_says(state[&key].try_to_data::<f32>(), &cause);
            assert_says((&state[&key] * 2.0).sum().try_to_data::<f32>(), &cause);
            let (layer, options) = (Linear::new(3, 2).to(Device::best()), LoadOptions::new().strict(false));
            let before = layer.weight.tensor();
            assert_says(load_with(&layer, fixture(name), options.rename(&key, "weight")), &cause);
            assert_same(&layer.weight.tensor(), &before, 0.0);
        }
    }
    let header = br#"{"a": {"dtype": "F8_E8M0", "shape": [2], "data_offsets": [0, 2]},
        "b": {"dtype": "U8", "shape": [1], "data_offsets": [2, 3]}}"#;
    let state = reading("x.safetensors", &safetensors(header, &[0, 0, 7])).unwrap();
    assert_eq!(state["b"].to_data::<u8>(), [7]);
    assert_says(state["a"].try_to_data::<f32>(), "a is F8_E8M0, which oxyfuse has no dtype for");
}

#[test]
fn a_whole_module_or_a_lone_object_gives_its_state_dict() {
    let (module, object) = (network(), network());
    load(&module, fixture("module-legacy.pt")).unwrap();
    load_with(&object, fixture("dataclass.pt"), LoadOptions::new().rename("model.", "")).unwrap();
    [module, object].iter().for_each(assert_counts_up);
    load(&Linear::new(1, 1), "tests/fixtures/files/module.pt").unwrap();
}

#[test]
fn a_pickle_that_names_os_system_runs_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let marker = folder.path().join("marker");
    let command = format!("echo > \"{}\"", marker.display());
    let call = [b"cos\nsystem\nX", &(command.len() as u32).to_le_bytes()[..], command.as_bytes(), b"\x85R"].concat();
    let alone = [b"\x80\x02", &call[..], b"."].concat();
    assert_says(reading("a.pt", &zipped(&[("x/data.pkl", &alone)])), "refers to os.system, and nothing in it was run");
    assert_says(reading("a.pt", &alone), "`torch.save` did not write it");
    assert_says(reading("a.npy", &npy("'|O'", "()", &alone)), "pickled Python objects");

    let view = pickled_view(1, 0, &[], &[]);
    let beside = [b"}(U\x01a", &call[..], b"U\x01b", &view[..view.len() - 1], b"u."].concat();
    let state = reading("a.pt", &zipped(&[("x/data.pkl", &beside), ("x/data/0", &2f32.to_le_bytes())])).unwrap();
    assert_eq!((state.len(), state["b"].item()), (1, 2.0));
    assert!(!marker.exists());
}

#[test]
fn a_wrong_checksum_is_an_error() {
    let mut bytes = fs::read(fixture(CHECKPOINTS[0])).unwrap();
    let weight: Vec<u8> = (0..6u8).flat_map(|at| f32::from(at).to_le_bytes()).collect();
    let at = bytes.windows(weight.len()).position(|window| window == weight).unwrap();
    bytes[at] = 1;
    assert_says(reading("a.pt", &bytes), "Invalid checksum");
}

#[test]
fn a_batch_norm_keeps_its_count_if_the_file_has_none() {
    let (model, mut state) = (network(), network().state_dict());
    let _ = model.forward(&Tensor::ones([2, 3]).to(Device::best()));
    assert!(state.remove("1.num_batches_tracked").is_some());
    model.load_state_dict(&state).unwrap();
    let report = model.load_state_dict_with(&state, LoadOptions::new().strict(false)).unwrap();
    assert_eq!(
        (report.to_string(), model.state_dict()["1.num_batches_tracked"].item()),
        ("loaded 6 tensors".into(), 1.0)
    );
    assert!(state.remove("1.running_mean").is_some());
    assert!(model.load_state_dict(&state).unwrap_err().to_string().ends_with("missing: 1.running_mean"));
}

#[test]
fn an_npz_gives_its_numbers_whatever_lies_beside_them() {
    let state = load_tensors(fixture("mixed.npz")).unwrap();
    assert_eq!(state.keys().collect::<Vec<_>>(), ["spectrum", "x"]);
    assert_close(&state["x"], &[0.0, 1.0], 0.0);
    assert_says(state["spectrum"].try_to_data::<f32>(), "spectrum is <c8, which oxyfuse has no dtype for");
    let text = zipped(&[("names.npy", &npy("'<U1'", "(1,)", b"a\0\0\0"))]);
    assert_says(reading("a.npz", &text), "the elements of names are text");
}

#[test]
fn the_error_for_another_format_says_what_the_file_is() {
    let tar = [&b"././@PaxHeader"[..], &[0; 243], b"ustar\x0000", &[0; 247]].concat();
    let script = zipped(&[("x/data.pkl", b"\x80\x02}."), ("x/constants.pkl", b"\x80\x02).")]);
    let cases = [
        (&b"\x89HDF\r\n\x1a\n"[..], "an HDF5 file"),
        (b"<!DOCTYPE html>", "a web page"),
        (&gzip(b"weights"), "gzip"),
        (&tar, "a tar archive"),
        (&script, "TorchScript"),
        (&zipped(&[("x/data.pkl", b"(dp0\n.")]), "pickle protocol 0"),
    ];
    for (bytes, what) in cases {
        ["a.pth", "a.safetensors", "a"].into_iter().for_each(|name| assert_says(reading(name, bytes), what));
    }
}
