//! Saves that are cut off.

use super::limited::*;
use oxyfuse::prelude::*;
use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    os::unix::process::ExitStatusExt,
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

const ELEMENTS: usize = 1 << 16;

/// Every element is the step, so a mixture of two files would show.
fn checkpoint(step: usize) -> Checkpoint {
    let model = Linear::new(1, 1);
    let data = [("steps".to_owned(), Tensor::from_vec(vec![step as f32; ELEMENTS], [ELEMENTS]))];
    Checkpoint::new(&model, &Sgd::new(model.parameters(), 0.1), step).with("data", data.into())
}

fn step_of_whole(path: &Path) -> usize {
    let checkpoint = Checkpoint::load(path).unwrap();
    assert!(checkpoint.get("data").unwrap()["steps"].to_vec() == [checkpoint.step() as f32; ELEMENTS]);
    checkpoint.step()
}

fn files_in(folder: &Path) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[test]
fn a_hundred_kills_each_leave_a_whole_checkpoint_and_at_most_one_draft() {
    if let Some(folder) = child_folder() {
        let path = folder.join("run");
        let (first, mut start) = (step_of_whole(&path) + 1, Instant::now());
        // It ends by itself if the parent has died.
        for step in first..first + 10_000 {
            checkpoint(step).save(&path).unwrap();
            eprintln!("{}", std::mem::replace(&mut start, Instant::now()).elapsed().as_micros());
        }
        return;
    }
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(0));
    let (path, mut step, mut drafts) = (folder.path().join("run"), 0, 0);
    checkpoint(step).save(&path).unwrap();
    for _ in 0..100 {
        let mut saver = child("true", folder.path()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        // The time of its first save spreads the kills over a whole one, on a disk of any speed.
        let mut lines = BufReader::new(saver.stderr.take().unwrap()).lines();
        let micros = lines.next().and_then(|line| line.ok()?.parse().ok());
        std::thread::sleep(Duration::from_micros(rng.u64(..=micros.unwrap_or(0))));
        saver.kill().unwrap();
        assert!(saver.wait().unwrap().signal() == Some(9) && micros.is_some());
        let earlier = std::mem::replace(&mut step, step_of_whole(&path));
        assert!(step > earlier && files_in(folder.path()) <= 2, "{} files", files_in(folder.path()));
        drafts += files_in(folder.path()) - 1;
    }
    println!("{drafts} kills came while a file was being written");
    assert!(drafts > 0);
}

#[test]
fn a_save_clears_away_abandoned_drafts_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let paths = [".oxyfuse-dead00.draft", ".oxyfuse-live00.draft", ".oxyfuse-notes", "notes.draft"];
    let paths = paths.map(|name| folder.path().join(name));
    let files = paths.each_ref().map(|path| File::create(path).unwrap());
    files[1].lock().unwrap();
    // Those of a model's folder.
    let staged = [&paths[0], &paths[1]].map(|draft| draft.with_extension("drafts").join("1"));
    staged.iter().for_each(|path| fs::create_dir_all(path).unwrap());
    checkpoint(1).save(folder.path().join("run")).unwrap();
    assert_eq!(paths.map(|path| path.exists()), [false, true, true, true]);
    assert_eq!(staged.map(|path| path.parent().unwrap().exists()), [false, true]);
}

#[test]
fn saves_that_race_for_one_path_all_succeed_and_leave_it_whole() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("run");
    std::thread::scope(|scope| {
        for step in 0..4 {
            scope.spawn(move || {
                for _ in 0..5 {
                    checkpoint(step).save(path).unwrap();
                    assert!(step_of_whole(path) < 4);
                }
            });
        }
    });
    assert_eq!(files_in(folder.path()), 1);
}

#[test]
fn a_full_disk_is_an_error_that_leaves_the_old_checkpoint_and_no_draft() {
    let prepare = |folder: &Path| checkpoint(1).save(folder.join("run")).unwrap();
    limited("trap '' XFSZ && ulimit -f 64", prepare, |folder| {
        let path = folder.join("run");
        let message = checkpoint(2).save(&path).unwrap_err().to_string();
        let cause = "cannot be written, and is left as it was: File too large (os error 27)";
        assert_eq!(message, format!("{}: {cause}", path.display()));
        assert_eq!((step_of_whole(&path), files_in(folder)), (1, 1));
    });
}
