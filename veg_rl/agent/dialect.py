"""A dialect: how a model is prompted, and how it writes calls and answers. This is its YAML's schema."""

import math
from string import Template
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from veg_rl.files import validating
from veg_rl.images import Filter, Grid, Size
from veg_rl.markup import Markup, Reasoning
from veg_rl.protocol import Decoding

FORMAT_VERSION = 1
_OF_ITEM = ("question", "options", "instruction", "width", "height")
_MOST_CELLS = 100
_CORNERS = ("x1", "y1", "x2", "y2")


def _template(*required: str, optional: tuple[str, ...] = ()) -> AfterValidator:
    def check(text: str) -> str:
        template = Template(text)
        if not template.is_valid():
            raise ValueError("has a lone $; write $$ for a dollar sign")
        names = set(template.get_identifiers())
        if missing := [name for name in required if name not in names]:
            raise ValueError(f"must contain ${missing[0]}")
        if unknown := sorted(names - {*required, *optional}):
            raise ValueError(f"has the unknown placeholder ${unknown[0]}")
        return text

    return AfterValidator(check)


def _coarse(grid: Grid) -> Grid:
    if not all(1 <= cells <= _MOST_CELLS for cells in grid):
        raise ValueError(f"a grid has 1 to {_MOST_CELLS} columns, and as many rows")
    return grid


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Prompt(_Section):
    system: Annotated[str, _template()] | None = None
    user: Annotated[str, _template("image", "question", optional=_OF_ITEM)]
    tools: tuple[dict[str, JsonValue], ...] = ()  # function schemas, which the chat template describes


class Instruction(_Section):
    """How to answer, for each kind of question."""

    options: str = ""
    free_text: str = ""


class Prompts(_Section):
    tool: Prompt
    direct: Prompt
    option: Annotated[str, _template("letter", "text")] = "$letter. $text"
    options: Annotated[str, _template("lines")] = "$lines"
    instruction: Instruction = Instruction()


class Function(_Section):
    """A call written as JSON: `{"name": ..., "arguments": {...}}`, or with no name the arguments alone."""

    name: str | None = None
    xml: bool = Field(False, exclude_if=lambda xml: not xml)  # it is written as XML elements instead
    box: str  # the argument that holds the four coordinates
    source: str | None = None  # the argument that picks the image: the question's, then each crop
    counts_from: Literal[0, 1] = 0
    # For a tool that names its images: the question's image, and a template for crops counted from 1.
    source_names: tuple[str, Annotated[str, _template("crop")]] | None = None
    required: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _xml_has_a_name(self) -> Self:
        if self.xml and self.name is None:
            raise ValueError("a call in XML needs the function's `name`")
        return self


class CallSyntax(_Section):
    open: str = Field(min_length=1)
    close: str = Field(min_length=1)
    # Further pairs of tags that mark a call, for a model that writes its searches and its code differently.
    other_tags: tuple[tuple[str, str], ...] = Field((), exclude_if=lambda pairs: not pairs)
    stop: bool = False  # generation stops at the closing tag
    per_turn: Literal["all", "first", "last"] = "all"  # which of a turn's calls are run
    function: Function | None = None  # without it, a call is four bare numbers
    program: bool = False  # the call is Python, for the sandbox
    notebook: bool = Field(False, exclude_if=lambda cells: not cells)  # its programs are a notebook's cells
    # Another tool, by its name in `agent.tools.TOOLS`. A dialect file cannot register one.
    tool: str | None = Field(None, exclude_if=lambda name: name is None)
    written: Annotated[str, _template(*_CORNERS)]  # the body of a call that we write for the model
    # A number N means coordinates from 0 to N. Pixels are those of the image as shown, or as stored.
    coordinates: (
        PositiveFloat | Literal["shown_pixels", "original_pixels", "uncapped_pixels", "fractions_or_pixels"]
    )
    padding: float = Field(default=0, ge=0, le=1)  # on every side, as a share of the source
    min_side: PositiveInt = 1
    max_aspect: float = Field(default=100, ge=1)
    # Snaps crops and counterfactuals to whole cells, so crops repeat and cached image features are reused.
    grid: Annotated[Grid, AfterValidator(_coarse)] | None = Field(None, exclude_if=lambda grid: grid is None)

    @property
    def counts_shown_pixels(self) -> bool:
        """Whether a resize that we do not know of would misplace the model's boxes."""
        return self.coordinates in ("shown_pixels", "uncapped_pixels")

    @property
    def cells(self) -> Grid | None:
        """The grid that a call we write must follow: the dialect's, or that of its coarse coordinates."""
        side = self.coordinates
        coarse = isinstance(side, float) and side.is_integer() and 1 < side <= _MOST_CELLS
        return self.grid or (Grid(int(side), int(side)) if coarse else None)

    @property
    def names_images(self) -> bool:
        """Whether a call can be aimed at any of a question's images, and not just at the first."""
        return bool(self.function and self.function.source and not self.function.source_names)

    @property
    def own_kind(self) -> str:
        """The key of the dialect's own tool in `agent.tools.TOOLS`."""
        return self.tool or ("python" if self.program else "zoom")

    @property
    def own_name(self) -> str | None:
        """The function that a call of the dialect's own tool names, if calls name one."""
        return self.function.name if self.function else None

    @model_validator(mode="after")
    def _other_tags_are_no_shorter(self) -> Self:
        if any(len(begin) < len(self.open) or len(end) < len(self.close) for begin, end in self.other_tags):
            raise ValueError("`other_tags` must be at least as long as `open` and `close`")
        return self

    @model_validator(mode="after")
    def _no_grid_for_programs(self) -> Self:
        if self.grid and self.program:
            raise ValueError("a program cuts its own crops, so it takes no grid")
        return self

    @model_validator(mode="after")
    def _a_notebook_has_programs(self) -> Self:
        if self.notebook and not self.program:
            raise ValueError("`notebook` needs `program: true`")
        return self


class Observation(_Section):
    role: Literal["user", "tool", "assistant"]  # "assistant" puts it inside the model's open turn
    crop: Annotated[str, _template("image", optional=(*_OF_ITEM, "call", "crop", "text"))] = "$image"
    printed: Annotated[str, _template("text")] = "$text"
    error: Annotated[str, _template(optional=("error",))] = "Error: $error"
    named: Annotated[str, _template("text")] | None = Field(default=None, exclude_if=lambda t: t is None)

    @property
    def text(self) -> str:
        """For a named tool's text. By default it takes the crop's place, unless that announces a crop."""
        if self.named is not None:
            return self.named
        if {"width", "height", "crop", "text"} & set(Template(self.crop).get_identifiers()):
            return self.printed
        before, _, after = self.crop.replace("${image}", "$image").partition("$image")
        return before + "${text}" + ("\n" if after[:1] not in "\n<" else "") + after


class AnswerForm(_Section):
    prefix: str = Field(min_length=1)
    letter: Annotated[str, _template("letter")] = "$letter"  # with any space that follows the prefix
    suffix: str = ""
    lead: str = ""  # before the prefix, in a turn that an observation left open


class Resize(_Section):
    """Qwen's rule: sides become multiples of `factor`, and the area stays within the limits."""

    factor: PositiveInt = 1
    min_pixels: PositiveInt = 1
    max_pixels: PositiveInt | None = None
    min_side: PositiveInt = 1
    filter: Filter = "bicubic"

    def caps(self, size: Size) -> bool:
        """Whether an image of this size is shrunk to meet `max_pixels`."""
        area = math.prod(max(1, round(side / self.factor)) * self.factor for side in size)
        return self.max_pixels is not None and area > self.max_pixels

    def fit(self, size: Size) -> Size:
        cells = [max(1, round(side / self.factor)) for side in size]
        area = cells[0] * cells[1] * self.factor**2
        if self.max_pixels is not None and self.caps(size):
            shrink = math.sqrt(size.width * size.height / self.max_pixels)
            cells = [max(1, math.floor(side / shrink / self.factor)) for side in size]
        elif area < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (size.width * size.height))
            whole = math.ceil if self.factor > 1 else math.floor  # with no grid, sides are truncated
            cells = [whole(side * grow / self.factor) for side in size]
        if min(cells) * self.factor < self.min_side:
            cells = [math.ceil(side * self.min_side / min(size) / self.factor) for side in size]
        return Size(cells[0] * self.factor, cells[1] * self.factor)


class NamedTool(_Section):
    """A tool beside the dialect's own. Its function comes from `--tool`, and never from a dialect."""

    name: str = Field(pattern=r"^[A-Za-z_][\w.-]{0,63}$")
    # A `region` is named as for the zoom. A tool that takes other `arguments` has no counterfactual.
    takes: Literal["region", "arguments"] = "region"
    description: str | None = None  # it is added to the prompt; leave it out if the prompt has its own
    parameters: dict[str, JsonValue] = {}  # each argument's JSON schema, for the description


class Video(_Section):
    """For items that are videos: how their frames are first shown, and the tool that shows some again."""

    frame: Resize = Resize()
    tool: str = "select_frames"
    argument: str = "frames"  # a list of frames, counted from 1
    most: PositiveInt = 8  # in one call
    description: str | None = "Returns the chosen frames of the video, enlarged. The first frame is 1."
    observation: Annotated[str, _template("image", optional=_OF_ITEM)] | None = None  # by default, a crop's


class Images(_Section):
    overview: Resize = Resize()
    crop: Resize = Resize()
    source: Resize | None = None  # crops are cut from a copy of this size, not from the original
    processor: dict[str, JsonValue] = {}  # settings for the image processors that have them


class Limits(_Section):
    max_calls: PositiveInt = 12
    max_turn_tokens: PositiveInt = 2048
    max_tokens: PositiveInt = 32768  # all that follows the first prompt, observations included


class Dialect(_Section):
    format_version: int = FORMAT_VERSION
    name: str
    prompts: Prompts
    call: CallSyntax
    tools: tuple[NamedTool, ...] = Field((), exclude_if=lambda tools: not tools)
    video: Video | None = Field(None, exclude_if=lambda video: video is None)
    observation: Observation
    answer: AnswerForm
    reasoning: Reasoning = Field(Reasoning(), exclude_if=lambda tags: tags == Reasoning())
    images: Images = Images()
    decoding: Decoding = Decoding()
    limits: Limits = Limits()
    wording: dict[str, str] = {}  # where each text came from that is not the dialect's own

    @model_validator(mode="after")
    def _tools_have_different_names(self) -> Self:
        names = [
            self.own_tool,
            *(tool.name for tool in self.tools),
            *([self.video.tool] if self.video else []),
        ]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two tools are called {twice[0]}")
        return self

    @property
    def own_tool(self) -> str:
        """What figures call the dialect's own tool."""
        return self.call.own_name or self.call.own_kind

    def without_video(self) -> "Dialect":
        """It treats every item that is not a video exactly as this dialect does."""
        return self.model_copy(update={"video": None})

    @property
    def markup(self) -> Markup:
        """The tags that a server parses. It parses calls only if they are of named functions."""
        if (function := self.call.function) is None or function.name is None:
            return Markup(self.reasoning)
        return Markup(self.reasoning, self.call.open, self.call.close, function.xml)

    def with_settings(self, **settings: Any) -> "Dialect":
        """A copy with other decoding, limits, `coordinates` or overview `max_pixels`. None keeps a value."""
        content = self.model_dump()
        homes = dict.fromkeys(Decoding.model_fields, content["decoding"])
        homes |= {"coordinates": content["call"], "max_pixels": content["images"]["overview"]}
        for name, value in settings.items():
            if value is not None:
                homes.get(name, content["limits"])[name] = value
        with validating("bad setting"):
            return Dialect.model_validate(content)
