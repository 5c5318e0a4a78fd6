//! Reads a process's place in its group from the variables that its launcher sets.

use crate::{Error, Result, backend::collective::Rendezvous};
use rustc_hash::FxBuildHasher;
use std::{hash::BuildHasher, ops::Range, str::FromStr, time::Duration};

const TIMEOUT: Duration = Duration::from_secs(300);
/// Below the ports that Linux hands out to outgoing connections.
const PORTS: Range<u64> = 20000..29000;

/// The names of one launcher's variables.
struct Launcher {
    rank: &'static str,
    world_size: &'static str,
    local_rank: &'static str,
    /// It has the world size's value if there is one machine.
    local_size: &'static str,
}

const fn launcher([rank, world_size, local_rank, local_size]: [&'static str; 4]) -> Launcher {
    Launcher { rank, world_size, local_rank, local_size }
}

/// Batch scripts and other launchers set these too.
const TORCHRUN: Launcher = launcher(["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"]);

/// The innermost first, as `srun` may start the others. A batch script has `SLURM_NTASKS` too, but is one process.
const OTHERS: [Launcher; 3] = [
    launcher([
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ]),
    launcher(["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]),
    launcher(["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"]),
];

struct Variables<F>(F);

/// `None` for a process that is alone.
pub(super) fn rendezvous(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Rendezvous>> {
    let variables = Variables(|name: &str| variable(name).filter(|value| !value.trim().is_empty()));
    let Some(launcher) = variables.launcher() else { return Ok(None) };
    let world_size: usize = variables.require(launcher.world_size)?;
    if world_size == 1 {
        return Ok(None);
    }
    let (rank, local_rank) = (variables.require(launcher.rank)?, variables.require(launcher.local_rank)?);
    if rank >= world_size {
        return Err(wrong(format!("{} is {rank}, but {} is {world_size}", launcher.rank, launcher.world_size)));
    }
    let timeout = match variables.number::<f64>("OXYFUSE_GROUP_TIMEOUT")? {
        None => TIMEOUT,
        Some(seconds) => {
            (Duration::try_from_secs_f64(seconds).ok().filter(|timeout| !timeout.is_zero())).ok_or_else(|| {
                wrong(format!("OXYFUSE_GROUP_TIMEOUT is {seconds}, and must be a positive number of seconds"))
            })?
        }
    };
    let (address, job) = match variables.0("NCCL_COMM_ID") {
        Some(address) => (address, 0),
        None => {
            let (host, job) = (variables.host(launcher)?, variables.job()?);
            // Never `MASTER_PORT`, where torchrun itself listens.
            (format!("{host}:{}", PORTS.start + job % (PORTS.end - PORTS.start)), job)
        }
    };
    Ok(Some(Rendezvous { rank, world_size, local_rank, address, job, timeout }))
}

fn wrong(reason: String) -> Error {
    Error::Distributed { reason }
}

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    /// The one that started this process.
    fn launcher(&self) -> Option<&'static Launcher> {
        let is_set = |name: &str| self.0(name).is_some();
        // `srun --mpi=pmi2` sets MPICH's rank and size, but not its local rank.
        let other = OTHERS
            .iter()
            .find(|other| is_set(other.world_size) && (is_set(other.local_rank) || other.rank != "PMI_RANK"));
        // What a script exports before it calls `srun` or `mpirun` is the same on all ranks. It lacks a rank, or else
        // counts the very processes that these start.
        let is_inherited = |other: &&Launcher| {
            !is_set("TORCHELASTIC_RUN_ID")
                && (!is_set(TORCHRUN.rank) || self.0(TORCHRUN.world_size) == self.0(other.world_size))
        };
        if is_set(TORCHRUN.world_size) { other.filter(is_inherited).or(Some(&TORCHRUN)) } else { other }
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: String| {
            text.trim().parse().map_err(|_| wrong(format!("{name} is {text:?}, which is no valid number")))
        };
        self.0(name).map(parse).transpose()
    }

    fn require(&self, name: &str) -> Result<usize> {
        self.number(name)?.ok_or_else(|| wrong(format!("the launcher gave a world size, but did not set {name}")))
    }

    /// Rank 0's.
    fn host(&self, launcher: &Launcher) -> Result<String> {
        let is_one_machine = self.0(launcher.local_size) == self.0(launcher.world_size);
        let host = is_one_machine.then(|| "127.0.0.1".to_owned()).or_else(|| self.0("MASTER_ADDR"));
        let host = host.or_else(|| self.0("SLURM_STEP_NODELIST").map(|list| first_node(&list)));
        let host =
            host.ok_or_else(|| wrong("the ranks may be on several machines: set MASTER_ADDR to rank 0's".into()))?;
        let is_ipv6 = host.contains(':') && !host.starts_with('[');
        Ok(if is_ipv6 { format!("[{host}]") } else { host })
    }

    fn job(&self) -> Result<u64> {
        // Under Slurm, only some of the ranks of `mpirun` are in a step.
        let name =
            self.0("PMIX_NAMESPACE").unwrap_or_else(|| format!("{:?}", ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(&self.0)));
        Ok(self.number::<u16>("MASTER_PORT")?.map_or_else(|| FxBuildHasher.hash_one(name), u64::from))
    }
}

/// Of a list such as `gpu[07-09,12]-ib,login`.
fn first_node(list: &str) -> String {
    let (mut name, mut in_range, mut skips) = (String::new(), false, false);
    for character in list.chars() {
        match character {
            '[' => in_range = true,
            ']' => (in_range, skips) = (false, false),
            '-' | ',' if in_range => skips = true,
            ',' => break,
            _ if skips => {}
            _ => name.push(character),
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    fn under(variables: &str) -> Result<Option<Rendezvous>> {
        let pairs = || variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        rendezvous(|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
    }

    fn place(variables: &str) -> ([usize; 3], String) {
        let Rendezvous { rank, world_size, local_rank, address, .. } = under(variables).unwrap().unwrap();
        ([rank, world_size, local_rank], address)
    }

    const TORCHRUN: &str = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500";
    const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1";
    const SRUN: &str = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1 SLURM_STEP_NODELIST=gpu[07-09,12]-ib,x";

    #[test]
    fn a_process_without_a_launcher_is_alone() {
        for variables in ["", "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_LOCALID=0", "RANK=0 WORLD_SIZE=1", "WORLD_SIZE="] {
            assert_eq!(under(variables).unwrap(), None, "{variables}");
        }
    }

    #[test]
    fn each_launcher_gives_the_place_and_the_address() {
        assert_eq!(place(TORCHRUN), ([5, 8, 1], "head:22500".into()));
        assert_eq!(place(&format!("{SRUN} {TORCHRUN}")), place(TORCHRUN));
        assert_eq!(place(&format!("{TORCHRUN} NCCL_COMM_ID=other:7")).1, "other:7");
        assert_eq!(
            place(&format!("{MPIRUN} MASTER_ADDR=fe80::1 MASTER_PORT=80")),
            ([1, 2, 1], "[fe80::1]:20080".into())
        );
        let mpich = "PMI_RANK=0 PMI_SIZE=2 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 MASTER_PORT=80";
        assert_eq!(place(mpich), ([0, 2, 0], "127.0.0.1:20080".into()));
        assert_eq!(
            place(&format!("{SRUN} PMI_RANK=3 PMI_SIZE=4 MASTER_PORT=80")),
            ([3, 4, 1], "gpu07-ib:20080".into())
        );
    }

    #[test]
    fn what_a_batch_script_exports_does_not_hide_its_launcher() {
        for exported in ["WORLD_SIZE=4", "WORLD_SIZE=2", "WORLD_SIZE=4 RANK=0", "WORLD_SIZE=4 RANK=0 LOCAL_RANK=0"] {
            assert_eq!(place(&format!("{exported} {SRUN}")), place(SRUN), "{exported}");
        }
        assert_eq!(place(&format!("WORLD_SIZE=2 RANK=0 MASTER_ADDR=head {MPIRUN}")).0, [1, 2, 1]);
        let one_on_each_node = "TORCHELASTIC_RUN_ID=none RANK=2 WORLD_SIZE=4 LOCAL_RANK=0";
        assert_eq!(place(&format!("{one_on_each_node} {SRUN}")).0, [2, 4, 0]);
    }

    #[test]
    fn the_ranks_of_one_machine_meet_on_loopback() {
        let host =
            |tasks| place(&format!("{SRUN} SLURM_STEP_TASKS_PER_NODE={tasks} MASTER_ADDR=head MASTER_PORT=80")).1;
        assert_eq!([host("4"), host("2(x2)"), host("3,1")], ["127.0.0.1:20080", "head:20080", "head:20080"]);
    }

    #[test]
    fn the_port_is_never_that_of_torchrun() {
        for port in PORTS.step_by(7) {
            assert_ne!(place(&format!("MASTER_PORT={port} {TORCHRUN}")).1, format!("head:{port}"));
        }
    }

    #[test]
    fn two_jobs_on_one_machine_meet_at_different_ports() {
        let address = |job| place(&format!("{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE={job}")).1;
        assert_eq!(address("1"), address("1 SLURM_JOB_ID=7 SLURM_STEP_ID=0"));
        assert_ne!(address("1"), address("2"));
    }

    #[test]
    fn the_time_limit_can_be_set() {
        let timeout = |more: &str| under(&format!("{TORCHRUN} {more}")).unwrap().unwrap().timeout.as_secs_f64();
        assert_eq!((timeout(""), timeout("OXYFUSE_GROUP_TIMEOUT=2.5")), (300.0, 2.5));
    }

    #[test]
    fn a_wrong_variable_is_named() {
        for (variables, named) in [
            (MPIRUN, "MASTER_ADDR"),
            ("WORLD_SIZE=2", "RANK"),
            ("WORLD_SIZE=two", "WORLD_SIZE is \"two\""),
            ("WORLD_SIZE=2 RANK=2 LOCAL_RANK=0", "RANK is 2"),
            (&format!("{TORCHRUN} OXYFUSE_GROUP_TIMEOUT=-1"), "OXYFUSE_GROUP_TIMEOUT"),
        ] {
            assert!(under(variables).unwrap_err().to_string().contains(named), "{variables}");
        }
    }
}
