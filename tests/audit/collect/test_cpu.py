from identity.audit.collect.cpu import features_in


def test_of_an_x86_only_the_vendor_and_the_vector_instructions_count():
    cpuinfo = "vendor_id\t: AuthenticAMD\nflags\t\t: fpu ssse3 smep sme fma avx2 ibpb\n"
    assert features_in(f"{cpuinfo}\n{cpuinfo}") == ("AuthenticAMD", "avx2", "fma", "ssse3")


def test_on_arm_sme_is_a_matrix_instruction_set():
    cpuinfo = "Features\t: fp asimd aes sve2 sme bf16\nCPU implementer\t: 0x41\n"
    assert features_in(cpuinfo) == ("0x41", "asimd", "bf16", "sme", "sve2")
