//! `rverbs doctor`: why RDMA does not work here, and what mends it.

mod finding;
mod limit;
mod port;

use std::io::{Write, stdout};

use anyhow::{Result, bail, ensure};
use rdma_verbs::device::{Check, Context, diagnose};

use self::finding::Finding;
use crate::local_port::is_efa;

/// Prints findings as they are made.
#[derive(Default)]
struct Printer {
    faults: usize,
}

impl Printer {
    /// Returns whether it was good.
    fn note(&mut self, finding: Finding) -> Result<bool> {
        let mut out = stdout().lock();
        writeln!(out, "{:7}{}", if finding.good { "ok" } else { "FAULT" }, finding.text)?;
        finding.remedy.iter().try_for_each(|line| writeln!(out, "{:9}{line}", ""))?;
        self.faults += usize::from(!finding.good);
        Ok(finding.good)
    }
}

pub fn run(only: Option<&str>) -> Result<()> {
    let (mut printer, mut findings) = (Printer::default(), diagnose());
    // EFA has no use for rdma_cm, and only that needs the GUID.
    let concerns_rdma_cm = |check| matches!(check, Check::RdmaCm | Check::Guid);
    findings.retain(|found| !(found.is_fault && concerns_rdma_cm(found.check) && is_efa(found.device.as_deref())));
    let passed = |check| findings.iter().any(|found| found.check == check && !found.is_fault);
    for found in findings.iter().filter(|found| found.device.is_none()) {
        printer.note(found.into())?;
    }
    if passed(Check::Kernel) {
        printer.note(limit::locked_memory())?;
    }
    let mut names: Vec<_> = findings.iter().filter_map(|found| found.device.as_deref()).collect();
    names.dedup();
    if let Some(only) = only.filter(|_| !names.is_empty()) {
        ensure!(names.contains(&only), "there is no device {only:?}, only {}", names.join(", "));
        names = vec![only];
    }
    for name in names {
        examine(&mut printer, name, &findings, passed(Check::RdmaCm))?;
    }
    match printer.faults {
        0 => Ok(writeln!(stdout(), "\nRDMA works here.")?),
        1 => bail!("1 fault found"),
        count => bail!("{count} faults found"),
    }
}

/// Each check needs the one before it, so a device's first fault is its last. Only rdma_cm needs the GUID.
fn examine(
    printer: &mut Printer,
    name: &str,
    findings: &[rdma_verbs::device::Finding],
    mut has_rdma_cm: bool,
) -> Result<()> {
    for found in findings.iter().filter(|found| found.device.as_deref() == Some(name)) {
        match (printer.note(found.into())?, found.check) {
            (true, _) => {}
            (false, Check::Guid) => has_rdma_cm = false,
            (false, _) => return Ok(()),
        }
    }
    let (context, ports) = match Context::open(name).and_then(|context| context.ports().map(|ports| (context, ports))) {
        Ok(opened) => opened,
        Err(error) => {
            return printer.note(Finding::fault(error.to_string()).with_remedy("sudo dmesg | tail")).map(drop);
        }
    };
    printer.note(Finding::good(format!("{name} opens")))?;
    for port in ports {
        if printer.note(port::state(&context, &port))? && printer.note(port::address(&context, &port))? {
            printer.note(port::loopback(&context, &port, has_rdma_cm))?;
        }
    }
    Ok(())
}
