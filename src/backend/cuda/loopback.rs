//! Keeps NCCL's sockets on loopback, where `NCCL_SOCKET_IFNAME` names no interface.
//!
//! NCCL takes that setting only from the environment, which a process with threads cannot safely change, or from a
//! plugin. From 2.28.7 on it asks the system for `libnccl-env.so`, and a library of that name that is already open
//! serves. The plugin is four pointers and no code, so its file is written here. An earlier NCCL gets the
//! variable if the process has one thread, and is otherwise refused.

use super::libraries::NCCL;
use std::{
    env,
    ffi::{CStr, c_char, c_int},
    fs,
    io::{self, Write},
    sync::OnceLock,
};

const INTERFACE: &str = "NCCL_SOCKET_IFNAME";
const FIRST_WITH_PLUGINS: c_int = 22807;
/// The library's name starts at 1, and its symbol's at 16.
const STRINGS: &[u8; 40] = b"\0libnccl-env.so\0ncclEnvPlugin_v1\0\0\0\0\0\0\0\0";

unsafe extern "C" {
    fn getenv(name: *const c_char) -> *const c_char;
}

extern "C" fn begin(_major: u8, _minor: u8, _patch: u8, _suffix: *const c_char) -> c_int {
    0
}

extern "C" fn end() -> c_int {
    0
}

unsafe extern "C" fn setting(name: *const c_char) -> *const c_char {
    // SAFETY: NCCL passes a string, and would otherwise make this call itself.
    let (value, name) = unsafe { (getenv(name), CStr::from_ptr(name)) };
    if value.is_null() && name == c"NCCL_SOCKET_IFNAME" { c"=lo".as_ptr() } else { value }
}

/// Whether nothing names an interface, and NCCL would ask no plugin.
fn needs_the_variable() -> bool {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer, and this call starts nothing.
    NCCL.as_ref().map(|nccl| unsafe { (nccl.ncclGetVersion)(&mut version) });
    env::var_os(INTERFACE).is_none() && (1..FIRST_WITH_PLUGINS).contains(&version)
}

/// It must come before the driver starts its threads.
pub(super) fn confine_old_nccl() {
    if needs_the_variable() && fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
        // SAFETY: no other thread can be reading the environment, as there is none.
        unsafe { env::set_var(INTERFACE, "lo") };
    }
}

/// It must come before NCCL reads its settings.
pub(super) fn confine_nccl() -> io::Result<()> {
    if needs_the_variable() {
        let mend = "Call `ProcessGroup::join` before any thread starts, set NCCL_SOCKET_IFNAME=lo, or update NCCL";
        return Err(io::Error::other(format!("it is older than 2.28.7, and the process has threads. {mend}")));
    }
    load_plugin()
}

fn load_plugin() -> io::Result<()> {
    static PLUGIN: OnceLock<libloading::Library> = OnceLock::new();
    if PLUGIN.get().is_none() {
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(&plugin())?;
        // SAFETY: the file is the one just written, and has nothing to run.
        let library = unsafe { libloading::Library::new(file.path()) }.map_err(io::Error::other)?;
        PLUGIN.get_or_init(|| library);
    }
    Ok(())
}

/// A little-endian ELF library with one symbol, an `ncclEnv_v1_t`.
fn plugin() -> Vec<u8> {
    const READ_WRITE: u64 = 6 << 32;
    let machine: u64 = if cfg!(target_arch = "aarch64") { 183 } else { 62 };
    // Where each part starts, after the header and three segments.
    let [dynamic, hash, symbols, table, strings, size]: [u64; 6] = [232, 328, 352, 400, 432, 472];
    let pointers = [c"oxyfuse".as_ptr().cast(), begin as *const (), end as *const (), setting as *const ()];
    let parts: [&[u64]; 8] = [
        &[
            u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0"),
            0,
            3 | machine << 16 | 1 << 32,
            0,
            64,
            0,
            64 << 32 | 56 << 48,
            3,
        ],
        // PT_LOAD, PT_DYNAMIC, and PT_GNU_STACK, without which the stack would become executable.
        &[1 | READ_WRITE, 0, 0, 0, size, size, 1 << 16],
        &[2 | READ_WRITE, dynamic, dynamic, dynamic, hash - dynamic, hash - dynamic, 8],
        &[0x6474_e551 | READ_WRITE, 0, 0, 0, 0, 0, 16],
        // DT_SONAME, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ and the end.
        &[14, 1, 4, hash, 5, strings, 6, symbols, 10, size - strings, 0, 0],
        // One bucket, which holds symbol 1.
        &[1 | 2 << 32, 1, 0],
        // The null symbol, and a global object.
        &[0, 0, 0, 16 | 0x11 << 32 | 1 << 48, table, strings - table],
        &pointers.map(|pointer| pointer.expose_provenance() as u64),
    ];
    [bytemuck::cast_slice(&parts.concat()), &STRINGS[..]].concat()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_plugin_is_found_by_name_and_adds_only_the_interface() {
        type Setting = unsafe extern "C" fn(*const c_char) -> *const c_char;
        load_plugin().unwrap();
        // SAFETY: this is what NCCL does, and the table's last pointer has that type.
        let ask = |name: &CStr| unsafe {
            let plugin = libloading::Library::new("libnccl-env.so").unwrap();
            let value = (**plugin.get::<*const [Setting; 4]>(c"ncclEnvPlugin_v1").unwrap())[3](name.as_ptr());
            (!value.is_null()).then(|| CStr::from_ptr(value).to_string_lossy().into_owned())
        };
        assert_eq!(ask(c"NCCL_SOCKET_IFNAME").unwrap(), env::var("NCCL_SOCKET_IFNAME").unwrap_or("=lo".into()));
        assert_eq!([ask(c"PATH"), ask(c"NCCL_NO_SUCH_SETTING")], [env::var("PATH").ok(), None]);
    }
}
