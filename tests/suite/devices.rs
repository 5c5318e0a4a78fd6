//! Choosing a device.

use crate::support::*;
use oxyfuse::prelude::*;

#[test]
fn looking_for_a_device_says_nothing_about_a_missing_display() {
    if std::env::var_os("SUITE_ALONE").is_some() {
        Device::best().check().unwrap();
        return drop(Device::Wgpu(0).check());
    }
    let test = "devices::looking_for_a_device_says_nothing_about_a_missing_display";
    let report = rerun(&["--exact", test], &[("SUITE_ALONE", "1"), ("OXYFUSE_DEVICE", ""), ("XDG_RUNTIME_DIR", "")]);
    assert!(report.contains("1 passed") && !report.contains("XDG_RUNTIME_DIR"), "{report}");
}

#[test]
fn a_switch_is_not_set_for_a_build_that_ignores_it() {
    let is_set = ["SUITE_STATIC", "SUITE_WGPU_BASELINE"].iter().any(|name| std::env::var_os(name).is_some());
    assert!(cfg!(feature = "test-switches") || !is_set, "pass `--features test-switches`");
}
