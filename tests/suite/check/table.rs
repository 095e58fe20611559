//! Runs the table of op cases on each SIMD level and on each generation of simulated card.

use std::collections::BTreeSet;

use piebald::{
    Context, ContextOptions, DType, Exchange, SimdLevel,
    check::{Case, Outcome, cases},
};

use crate::support::on_rig::OnRig;

/// Runs the cases that are `wanted`, checks that none fails, and gives the number passed and the unsupported.
fn run(context: &Context, wanted: impl Fn(&Case) -> bool) -> (usize, Vec<String>) {
    let (mut passed, mut unsupported) = (0, Vec::new());
    for case in cases(context).unwrap().iter().filter(|case| wanted(case)) {
        match case.run(context) {
            Outcome::Passed { .. } => passed += 1,
            Outcome::Unsupported(reason) => unsupported.push(format!("{case}: {reason}")),
            failure => panic!("{case}: {failure:?}"),
        }
    }
    (passed, unsupported)
}

fn is_split(case: &Case) -> bool {
    case.devices().len() > 1
}

#[test]
fn every_simd_level_has_every_op() {
    for level in SimdLevel::available() {
        let mut options = ContextOptions::default();
        (options.simd, options.threads) = (Some(level), Some(2));
        let (passed, unsupported) = run(&Context::open_with("cpu", &options).unwrap(), |_| true);
        assert!(
            passed > 2500 && unsupported.is_empty(),
            "{level}: {passed} passed, but not {unsupported:#?}"
        );
    }
}

#[test]
fn every_split_works_on_cpus() {
    let (passed, unsupported) = run(&Context::open("cpu,cpu,cpu").unwrap(), is_split);
    assert!(passed > 2000 && unsupported.is_empty(), "{passed} passed, but not {unsupported:#?}");
}

/// Cards have no quantisers but those of `q8_0` and `q4_0`, so other blocks are written by the CPU.
fn check_only_quantisers_are_missing(unsupported: &[String]) {
    let types =
        DType::ALL.iter().filter(|dtype| dtype.is_quantized() && ![DType::Q8_0, DType::Q4_0].contains(dtype));
    let reasons: Vec<_> = types.map(|dtype| format!(" into {dtype} ")).collect();
    let others: Vec<_> =
        unsupported.iter().filter(|line| !reasons.iter().any(|reason| line.contains(reason))).collect();
    assert!(others.is_empty(), "{others:#?}");
}

/// The kernels in the PTX that this build has embedded.
fn embedded_kernels() -> BTreeSet<String> {
    let program = std::fs::read(env!("CARGO_BIN_EXE_piebald")).unwrap();
    let names =
        program.split(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(b".visible .entry "));
    names.map(|name| String::from_utf8_lossy(name).trim_end_matches('(').to_owned()).collect()
}

/// Checks every op on one card of a rig, and gives the kernels that were never launched.
fn check_card(rig: &str, card: usize) -> BTreeSet<String> {
    let body = OnRig::new(|device| {
        let context = Context::open(device).unwrap();
        let (passed, unsupported) = run(&context, |_| true);
        assert!(passed > 2500);
        // This checks its sums too, between two of the card's streams.
        context.time_exchange(&[context.devices()[0]; 2], Exchange::Kernel, 600).unwrap();
        let twice = Context::open(&format!("{device},{device}")).unwrap();
        assert_eq!(run(&twice, |case| case.op() == "prompt_sums"), (1, Vec::new()));
        check_only_quantisers_are_missing(&unsupported);
    });
    let stats = body.run(rig, &format!("cuda:{card}"), &[]).passed();
    let launched = stats["devices"][card]["by_kernel"].as_object().unwrap();
    let embedded = embedded_kernels();
    assert!(launched.keys().all(|kernel| embedded.contains(kernel)), "{embedded:?}");
    embedded.into_iter().filter(|kernel| !launched.contains_key(kernel)).collect()
}

#[test]
fn every_op_and_kernel_works_on_compute_capability_7_5() {
    let mut unused = check_card("2080ti-3090-4070", 0);
    // Wide tiles need more shared memory than it has.
    unused.retain(|kernel| !kernel.starts_with("matmul_fast_") || kernel.contains("narrow"));
    assert_eq!(unused, ["attention_prefill_512", "matmul_bf16", "to_bf16_pairs"].map(String::from).into());
}

#[test]
fn every_op_and_kernel_works_on_compute_capability_8_6() {
    assert_eq!(check_card("5060ti-3060", 1), [].into());
}

#[test]
fn every_op_and_kernel_works_on_compute_capability_8_9() {
    assert_eq!(check_card("2080ti-3090-4070", 2), [].into());
}

#[test]
fn every_op_and_kernel_works_on_compute_capability_12_0() {
    assert_eq!(check_card("5060ti-3060", 0), [].into());
}

fn check_splits(rig: &str, devices: &str) {
    let body = OnRig::new(|devices| {
        let context = Context::open(devices).unwrap();
        let (passed, unsupported) = run(&context, |case| case.devices().len() == context.devices().len());
        assert!(passed > 1000 && unsupported.is_empty(), "{passed} passed, but not {unsupported:#?}");
    });
    body.run(rig, devices, &[]).passed();
}

#[test]
fn every_pair_of_slice_types_works_on_two_cards() {
    check_splits("5060ti-3060", "cuda:0,cuda:1");
}

#[test]
fn every_pair_of_slice_types_works_on_three_cards() {
    check_splits("2080ti-3090-4070", "cuda:0,cuda:1,cuda:2");
}

#[test]
fn splits_work_with_peer_access_with_one_card_twice_and_with_the_cpu() {
    let body = OnRig::new(|devices| {
        let context = Context::open(devices).unwrap();
        let is_wanted = |case: &Case| is_split(case) && case.to_string().contains("q8_0+q4_0");
        let (passed, unsupported) = run(&context, is_wanted);
        assert!(passed > 40 && unsupported.is_empty(), "{passed} passed, but not {unsupported:#?}");
    });
    for devices in ["cuda:0,cuda:1", "cuda:0,cuda:0", "cuda:1,cpu"] {
        body.run("3090-3090-peer", devices, &[]).passed();
    }
}

/// The reference multiplies the Gaussian weights as they were drawn, in `f64`.
#[test]
fn grouped_fp8_products_are_finite_and_within_4_5_percent_of_f64() {
    let body = OnRig::new(|device| {
        let context = Context::open(device).unwrap();
        let mut all = cases(&context).unwrap();
        all.retain(|case| case.op() == "mul_mat_grouped" && case.to_string().contains("unrounded"));
        for words in ["fp8[", "fp8_ue8m0[", "[256,2] ", "[256,2,33]", "zero-block", "1e4"] {
            assert!(all.iter().any(|case| case.to_string().contains(words)), "no case has {words:?}");
        }
        for case in all {
            let Outcome::Passed { error, .. } = case.run(&context) else { panic!("{case}") };
            // Under 2% would mean that the reference had the rounded weights.
            assert!((0.02..=0.045).contains(&error.sqrt()), "{case}: {}", error.sqrt());
        }
    });
    for (rig, device) in
        [("5060ti-3060", "cuda:1"), ("2080ti-3090-4070", "cuda:2"), ("5060ti-3060", "cuda:0")]
    {
        body.run(rig, device, &[]).passed();
    }
}
