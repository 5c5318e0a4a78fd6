//! Rank 0 waits for the others to arrive, and then sends each the id that NCCL joins them by.

use super::driver::{Failure, Outcome};
use crate::backend::collective::Rendezvous;
use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    thread,
    time::{Duration, Instant},
};

const GREETING: u64 = u64::from_le_bytes(*b"oxyfuse1");
const RETRY_AFTER: Duration = Duration::from_millis(20);
/// How long a connection may take to open, and to say whose it is.
const PATIENCE: Duration = Duration::from_secs(2);

/// Whether no other machine can be in the group.
pub(super) fn is_on_loopback(Rendezvous { address, .. }: &Rendezvous) -> bool {
    address.starts_with("localhost:") || address.parse().is_ok_and(|address: SocketAddr| address.ip().is_loopback())
}

/// What `make` gives on rank 0, which calls it once all are there and its port is closed again.
pub(super) fn share<const N: usize>(
    rendezvous: &Rendezvous,
    make: impl FnOnce() -> Outcome<[u8; N]>,
) -> Outcome<[u8; N]> {
    let (start, Rendezvous { world_size, timeout, .. }) = (Instant::now(), rendezvous);
    let left = || timeout.checked_sub(start.elapsed()).filter(|left| !left.is_zero());
    let late = |why: String| {
        let seconds = timeout.as_secs_f64();
        Failure(format!(
            "not all {world_size} ranks arrived within {seconds} s, which OXYFUSE_GROUP_TIMEOUT sets ({why})"
        ))
    };
    if rendezvous.rank == 0 {
        let others = gather(rendezvous, || left().is_some()).map_err(|error| Failure(error.to_string()))?;
        if let Some(missing) = others.iter().position(Option::is_none) {
            return Err(late(format!("rank {} did not", missing + 1)));
        }
        let id = make()?;
        let sent = others.into_iter().flatten().try_for_each(|mut other| other.write_all(&id));
        return sent.map(|()| id).map_err(|error| Failure(format!("another rank has left: {error}")));
    }
    let mut why = String::new();
    while let Some(left) = left() {
        match ask(rendezvous, left) {
            Ok(id) => return Ok(id),
            Err(error) => why = format!("rank 0 gave no answer: {error}"),
        }
        thread::sleep(RETRY_AFTER);
    }
    Err(late(why))
}

fn hello(&Rendezvous { job, world_size, rank, .. }: &Rendezvous) -> [[u8; 8]; 4] {
    [GREETING, job, world_size as u64, rank as u64].map(u64::to_le_bytes)
}

fn listen(rendezvous: &Rendezvous) -> io::Result<TcpListener> {
    let mut addresses: Vec<SocketAddr> = rendezvous.address.to_socket_addrs()?.collect();
    // Debian gives a machine's own name a loopback address, which is not the one that other machines know it by.
    if !is_on_loopback(rendezvous) {
        let own = addresses.iter_mut().filter(|address| address.ip().is_loopback());
        own.for_each(|address| address.set_ip(Ipv4Addr::UNSPECIFIED.into()));
    }
    TcpListener::bind(&*addresses)
}

/// The connections of the ranks from 1 on that arrive in time. Any other is closed.
fn gather(rendezvous: &Rendezvous, has_time: impl Fn() -> bool) -> io::Result<Vec<Option<TcpStream>>> {
    let listener = listen(rendezvous)?;
    listener.set_nonblocking(true)?;
    let mut others: Vec<Option<TcpStream>> = (1..rendezvous.world_size).map(|_| None).collect();
    while others.iter().any(Option::is_none) && has_time() {
        let mut stream = match listener.accept() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                thread::sleep(RETRY_AFTER);
                continue;
            }
            accepted => accepted?.0,
        };
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let mut theirs = [[0; 8]; 4];
        let is_ours = stream.read_exact(theirs.as_flattened_mut()).is_ok() && theirs[..3] == hello(rendezvous)[..3];
        let rank = u64::from_le_bytes(theirs[3]) as usize;
        if let Some(place) = others.get_mut(rank.wrapping_sub(1)).filter(|_| is_ours)
            && place.replace(stream).is_some()
        {
            return Err(io::Error::other(format!("two processes say that they are rank {rank}")));
        }
    }
    Ok(others)
}

fn ask<const N: usize>(rendezvous: &Rendezvous, left: Duration) -> io::Result<[u8; N]> {
    let mut connected = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in rendezvous.address.to_socket_addrs()? {
        connected = connected.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE.min(left)));
    }
    let (mut stream, mut id) = (connected?, [0; N]);
    stream.set_read_timeout(Some(left))?;
    stream.write_all(hello(rendezvous).as_flattened())?;
    stream.read_exact(&mut id).map(|()| id)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rank 0's, of three.
    fn group(seconds: f64) -> Rendezvous {
        let address = TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr()).unwrap().to_string();
        Rendezvous { rank: 0, world_size: 3, local_rank: 0, address, job: 7, timeout: Duration::from_secs_f64(seconds) }
    }

    /// They start in this order, a while apart.
    fn meet<const N: usize>(all: [Rendezvous; N]) -> [Result<[u8; 4], String>; N] {
        let start = |own: Rendezvous| {
            thread::sleep(3 * RETRY_AFTER);
            thread::spawn(move || share(&own, || Ok([own.rank as u8, 1, 2, 3])).map_err(|Failure(why)| why))
        };
        all.map(start).map(|thread| thread.join().unwrap())
    }

    #[test]
    fn each_rank_gets_the_id_of_rank_zero_and_another_job_does_not() {
        let first = group(60.0);
        let rank = |rank| Rendezvous { rank, ..first.clone() };
        let stranger = Rendezvous { job: 8, timeout: Duration::from_secs(1), ..rank(1) };
        let [two, zero, stranger, one] = meet([rank(2), rank(0), stranger, rank(1)]);
        assert_eq!([zero, one, two], [const { Ok([0, 1, 2, 3]) }; 3]);
        assert!(stranger.unwrap_err().contains("not all 3 ranks arrived"));
        assert!(is_on_loopback(&first) && TcpStream::connect(&first.address).is_err());
    }

    #[test]
    fn a_rank_that_is_missing_or_there_twice_is_named() {
        let first = group(2.0);
        let rank = |rank| Rendezvous { rank, ..first.clone() };
        let [zero, one] = meet([rank(0), rank(1)]).map(Result::unwrap_err);
        assert!(zero.contains("rank 2 did not") && one.contains("not all 3 ranks arrived within 2 s"), "{zero}, {one}");
        let [zero, ..] = meet([rank(0), rank(1), rank(1)]).map(Result::unwrap_err);
        assert!(zero.contains("two processes say that they are rank 1"), "{zero}");
    }
}
