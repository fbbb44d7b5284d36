/- What a statement asks for, and the program that turns a compiled file into text. -/
import QedflowFormat
import Lean.PrivateName

open Lean

namespace Qedflow

def userName (name : Name) : Name := (privateToUserName? name).getD name

def isAuxiliary (name : Name) : Bool := (userName name).isInternalDetail

def hasSorry (e : Expr) : Bool := e.getUsedConstants.contains ``sorryAx

structure Statement where
  /-- All but inductive types. -/
  constants : Std.HashMap Name ConstantInfo := {}
  /-- Each inductive type and constructor, with the declaration that it is part of. -/
  inductives : Std.HashMap Name Declaration := {}
  /-- What has a `sorry` to replace, or a proof that rests on one. -/
  targets : Array ConstantInfo := #[]

def Statement.of (file : File) : Statement := Id.run do
  let mut it : Statement := {}
  let mut unproved : NameSet := NameSet.empty.insert ``sorryAx
  let mut used : NameSet := {}
  for declaration in file.declarations do
    if let .inductDecl _ _ types _ := declaration then
      for type in types do
        for name in type.name :: type.ctors.map (·.name) do
          it := { it with inductives := it.inductives.insert name declaration }
    let info : ConstantInfo ← match declaration with
      | .thmDecl v => pure (.thmInfo v)
      | .defnDecl v => pure (.defnInfo v)
      | .opaqueDecl v => pure (.opaqueInfo v)
      | .axiomDecl v => pure (.axiomInfo v)
      | _ => continue
    it := { it with constants := it.constants.insert info.name info }
    if (usedBy info).any unproved.contains then
      it := { it with targets := it.targets.push info }
      if info matches .thmInfo _ then unproved := unproved.insert info.name
      used := (usedBy info).foldl (·.insert ·) used
  -- Lean's own lemmas have no lasting names. Each is checked as part of the target that uses it.
  let isPart (info : ConstantInfo) :=
    (info matches .thmInfo _) && used.contains info.name
      && (userName info.name).components.tail.any (·.toString.startsWith "_proof_")
  return { it with targets := it.targets.filter (!isPart ·) }

/-- `sorry` in a type is a fault, unless the statement means it as an answer. -/
def Statement.sorryInTypes (it : Statement) : Array Name :=
  let constants := it.targets.filter (hasSorry ·.type) |>.map (·.name)
  it.inductives.fold (init := constants) fun found name declaration =>
    match declaration with
    | .inductDecl _ _ types _ =>
      let faulty (t : InductiveType) := t.name == name && (hasSorry t.type || t.ctors.any (hasSorry ·.type))
      if types.any faulty then found.push name else found
    | _ => found

def namesAsJson (names : Array Name) : Json := toJson (names.map (toString ∘ userName))

/-- Writes `Main.olean` as `Main.text`. For a statement, it also prints what that asks for. -/
def exportMain (arguments : List String) : IO Unit := onThread do
  -- A `module` keeps its proofs in the last of three parts.
  let parts ← #["Main.olean", "Main.olean.server", "Main.olean.private"].map System.FilePath.mk
    |>.filterM (·.pathExists)
  let some (data, _) := (← readModuleDataParts parts).back? | throw (.userError "nothing was compiled")
  writeFile data "Main.text"
  if arguments == ["statement"] then
    let file ← readFile "Main.text"
    let statement := Statement.of file
    let unchecked := data.constants.filter fun it =>
      (it.isUnsafe || it.isPartial) && !isAuxiliary it.name && (usedBy it).contains ``sorryAx
    IO.println <| Json.compress <| Json.mkObj [
      ("targets", namesAsJson (statement.targets.map (·.name))),
      ("sorry_in_types", namesAsJson statement.sorryInTypes),
      ("unchecked", namesAsJson (unchecked.map (·.name))),
      ("prelude", toJson (!file.imports.contains `Init))]

end Qedflow
