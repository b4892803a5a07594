"""Which peers a benchmark runs. Each runs in every form that could be PyTorch's fastest on this machine."""

from dataclasses import dataclass

from failure import Failure

MODES = ("single", "ddp", "fsdp2", "trl-padded", "trl-single")


@dataclass(frozen=True)
class Form:
    compiled: bool = False
    bf16: bool = False  # Autocast on the CPU. On a GPU every contender runs in bf16.

    def words(self) -> list[str]:
        return [word for word, applies in (("compiled", self.compiled), ("bf16", self.bf16)) if applies]

    @property
    def name(self) -> str:
        return " ".join(self.words()) or "eager"

    def peer_name(self, mode: str) -> str:
        """As --peers spells it."""
        return "-".join([mode, *self.words()])

    def title(self, peer: str) -> str:
        return ", ".join([peer, *self.words()])

    def flags(self) -> list[str]:
        """For twin.py and sft.py."""
        return [*(["--compile"] if self.compiled else []), *(["--precision", "bf16"] if self.bf16 else [])]


EAGER = Form()
FORMS = (EAGER, Form(compiled=True), Form(bf16=True), Form(compiled=True, bf16=True))
ALL_NAMES = {form.peer_name(mode) for mode in MODES for form in FORMS}


def forms_for(on_gpu: bool, only_eager: bool, cpu_has_bf16: bool) -> list[Form]:
    if on_gpu:
        return [Form(compiled=not only_eager)]
    return [form for form in FORMS if not (form.compiled and only_eager) and (cpu_has_bf16 or not form.bf16)]


@dataclass(frozen=True)
class Peers:
    forms: list[Form]
    names: tuple[str, ...] = ()  # From --peers. None named means all.

    def __post_init__(self) -> None:
        possible = [form.peer_name(mode) for mode in MODES for form in self.forms]
        for name in self.names:
            if name not in possible:
                raise Failure(
                    f"--peers {name} does not run with this machine and these flags, which have {', '.join(possible)}."
                )

    def forms_of(self, mode: str) -> list[Form]:
        return [form for form in self.forms if not self.names or form.peer_name(mode) in self.names]
