//! `rverbs doctor`: why RDMA does not work here, and what mends it.

mod host;
mod port;

use std::io::{Write, stdout};

use anyhow::{Result, bail, ensure};
use rdma_verbs::Device;

/// What one check found.
struct Finding {
    good: bool,
    text: String,
    /// Lines for a shell.
    remedy: Vec<String>,
}

impl Finding {
    fn good(text: impl Into<String>) -> Self {
        Self { good: true, text: text.into(), remedy: Vec::new() }
    }

    fn fault(text: impl Into<String>) -> Self {
        Self { good: false, ..Self::good(text) }
    }

    fn mend(mut self, line: impl Into<String>) -> Self {
        self.remedy.push(line.into());
        self
    }
}

/// Prints findings as they are made.
#[derive(Default)]
struct Chart {
    faults: usize,
}

impl Chart {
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
    let mut chart = Chart::default();
    if chart.note(host::kernel())? {
        let has_rdma_cm = chart.note(host::rdma_cm())?;
        chart.note(host::locked_memory())?;
        let mut names = host::devices();
        if names.is_empty() {
            chart.note(host::no_device())?;
        } else if let Some(only) = only {
            ensure!(names.iter().any(|name| name == only), "there is no device {only:?}, only {}", names.join(", "));
            names = vec![only.to_owned()];
        }
        for name in names {
            examine(&mut chart, &name, has_rdma_cm)?;
        }
    }
    match chart.faults {
        0 => Ok(writeln!(stdout(), "\nRDMA works here.")?),
        1 => bail!("1 fault found"),
        count => bail!("{count} faults found"),
    }
}

/// Each check needs the one before it, so a device's first fault is its last.
fn examine(chart: &mut Chart, name: &str, has_rdma_cm: bool) -> Result<()> {
    if !chart.note(host::device_node(name))? {
        return Ok(());
    }
    let Some(device) = Device::list().unwrap_or_default().into_iter().find(|device| device.name() == name) else {
        return chart.note(host::no_provider(name)).map(drop);
    };
    let (context, ports) = match device.open().and_then(|context| context.ports().map(|ports| (context, ports))) {
        Ok(opened) => opened,
        Err(error) => return chart.note(Finding::fault(error.to_string()).mend("sudo dmesg | tail")).map(drop),
    };
    chart.note(Finding::good(format!("{name} has its provider library, and opens")))?;
    for port in ports {
        if chart.note(port::state(&context, &port))? && chart.note(port::address(&context, &port))? {
            chart.note(port::loopback(&context, &port, has_rdma_cm))?;
        }
    }
    Ok(())
}
