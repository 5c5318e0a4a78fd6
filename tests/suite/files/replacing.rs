//! What a save keeps of the file that it replaces.

use oxyfuse::prelude::*;
use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown, symlink},
    path::Path,
    process::Command,
};

fn old_file(path: &Path, mode: u32) {
    fs::write(path, "old").unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o777
}

#[test]
fn every_writer_keeps_the_mode_and_a_new_file_gets_the_usual_one() {
    let (folder, model) = (tempfile::tempdir().unwrap(), Linear::new(1, 1));
    let [weights, best, log, run, usual] =
        ["weights", "best", "log", "run", "usual"].map(|name| folder.path().join(name));
    let mut optimizer = Sgd::new(model.parameters(), 0.1);
    Checkpoint::new(&model, &optimizer, 0).save(&run).unwrap();
    File::create(&usual).unwrap();
    assert_eq!(mode(&run), mode(&usual));
    for wanted in [0o600, 0o640, 0o666] {
        let paths = [&weights, &best, &log, &run];
        paths.iter().for_each(|path| old_file(path, wanted));
        save(&model, &weights).unwrap();
        Checkpoint::new(&model, &optimizer, 0).save(&run).unwrap();
        let loader = DataLoader::new(TensorDataset::new(Tensor::ones([2, 1]), Tensor::ones([2, 1])), 2);
        let trainer = Trainer::new(&model, &mut optimizer, mse_loss).progress(false);
        trainer.save_best(&best).csv_log(&log).fit(&loader).unwrap();
        assert_eq!(paths.map(|path| (mode(path), fs::read(path).unwrap() == b"old")), [(wanted, false); 4]);
    }
}

#[test]
fn a_read_only_file_is_replaced_only_by_a_user_who_could_write_to_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights");
    old_file(&path, 0o444);
    // Only root can give a file away.
    let owner = if chown(&path, Some(1), Some(2)).is_ok() { (1, 2) } else { (0, 0) };
    let may_write = File::options().write(true).open(&path).is_ok();
    assert_eq!(save(&Linear::new(1, 1), &path).is_ok(), may_write);
    assert_eq!((mode(&path), fs::read(&path).unwrap() != b"old"), (0o444, may_write));
    let now = fs::metadata(&path).unwrap();
    assert!(owner == (0, 0) || owner == (now.uid(), now.gid()));
}

#[test]
fn a_link_is_replaced_by_a_file_as_private_as_its_target_which_stays() {
    let folder = tempfile::tempdir().unwrap();
    let [link, target] = ["latest", "epoch-3"].map(|name| folder.path().join(name));
    old_file(&target, 0o600);
    symlink(&target, &link).unwrap();
    save(&Linear::new(1, 1), &link).unwrap();
    assert_eq!((link.is_symlink(), mode(&link), fs::read(&target).unwrap()), (false, 0o600, b"old".to_vec()));
}

#[test]
fn a_pipe_is_written_to_and_not_replaced() {
    let (folder, model) = (tempfile::tempdir().unwrap(), Linear::new(1, 1));
    let [pipe, file] = ["pipe", "file"].map(|name| folder.path().join(name));
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let reader = std::thread::spawn({
        let pipe = pipe.clone();
        || fs::read(pipe).unwrap()
    });
    [&pipe, &file].into_iter().for_each(|path| save(&model, path).unwrap());
    assert!(fs::metadata(&pipe).unwrap().file_type().is_fifo());
    assert_eq!(reader.join().unwrap(), fs::read(file).unwrap());
}
